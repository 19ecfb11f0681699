"""`python -m runner.reproduce`, with each study shrunk to a few steps."""

import csv
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import yaml

from runner.components import ComponentFactory
from runner.launch.compose import compose_config
from runner.report.result import RESULT_FILE
from runner.report.styles import get_marker_style
from runner.report.values import group_by
from runner.reproduce import __main__ as command
from runner.reproduce import study
from runner.reproduce.page import list_provenance_values
from runner.reproduce.result_file import load_result_file
from runner.reproduce.study_tables import group_by_length
from runner.train.optimizer import build_optimizer
from tests.conftest import PLUGINS, ROOT, SHORT_RUN, TEXT_RUN, Run
from tests.runner.data.image_helpers import write_fashion_mnist

NAMES = [
    "anytime_cosine",
    "foam_ablation",
    "foam_gpt",
    "foam_grid",
    "foam_proxy",
    "foam_vit",
    "sf_ablation",
    "sf_decay",
]
TRAINING = [name for name in NAMES if name != "foam_proxy"]


def write_small_study(directory, name, **changes):
    """The study's own arms and figures, in a file of the same name."""
    values = yaml.safe_load((study.STUDY_DIRECTORY / f"{name}.yaml").read_text())
    small = values["small"]
    if name == "foam_proxy":
        small |= {"sizes": [8, 16], "decays": [1], "trials": 2}
    else:
        images = ["model.width=6", "model.mlp_width=8", "dataset.val_size=6", *SHORT_RUN, "train.steps=24"]
        images.append(f"dataset.path={write_fashion_mnist(directory / 'fashion')}")
        small["use"] += " " + " ".join(images if "vision" in small["use"] else [*TEXT_RUN, "train.steps=24"])
        small["use"] += " curves=false"
        small["seeds"] = [1]
        for arm in small["arms"].values():
            arm |= {"horizons": [12, 24]} if "horizons" in arm else {}
    small |= changes
    (directory / f"{name}.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    return directory / f"{name}.yaml"


def start_study(directory, *arguments):
    line = [sys.executable, "-m", "runner.reproduce", *map(str, arguments)]
    return subprocess.Popen(line, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.fixture
def reproduce(tmp_path, capsys, monkeypatch):
    """Its commands are forked from this process's fork server, which spares each test the import of torch."""

    def run_command(*arguments, status=0):
        assert command.main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return run_command


@pytest.fixture
def synthetic_trials(monkeypatch):
    """A trial starts no process, and its loss is lowest at half the learning rate that the search starts from."""

    def run_trial(job, values, launcher, output, report):
        distances = {key: math.log2(value / job.config_values[key]) for key, value in values.items()}
        return 2 + sum((distance + (key == "lr")) ** 2 for key, distance in distances.items())

    monkeypatch.setattr("runner.compare.pipeline.run_trial", run_trial)


def read_table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if name != "foam_gpt"])  # it has foam_vit's arms and figures
@pytest.mark.usefixtures("synthetic_trials")
def test_every_study_runs_end_to_end(tmp_path, reproduce, name):
    out = reproduce(write_small_study(tmp_path, name), "--jobs=1")
    figures, committed = tmp_path / "results/runs/studies" / f"{name}-small", ROOT / "results" / name
    files = [{path.name for path in each.iterdir() if path.stem != "claims"} for each in (figures, committed)]
    assert files[0] == files[1]  # one seed tests no claim
    result = load_result_file(figures)
    if name not in TRAINING:
        rows = {row["figure"]: float(row["ours"]) for row in read_table(figures / "results.csv")}
        assert rows["ROC-AUC of h, worst"] == min(each["auc"] for each in result.proxy["configurations"])
        return
    assert "differs from that of" in out
    arms, rows = result.comparisons[0].arms, read_table(next(figures.glob("[rl][eo]s*s.csv")))
    for arm in arms:
        best, start = min(arm.search.trials, key=lambda trial: trial.loss), arm.search.trials[0]
        assert arm.search.converged and best.values["lr"] == pytest.approx(start.values["lr"] / 2)
        summaries = [Run(next(tmp_path.glob(f"results/runs/**/{run.run_name}"))).summary for run in arm.runs]
        assert {(each["settings"]["seed"], each["settings"]["optimizer"]["lr"]) for each in summaries} == {
            (1, best.values["lr"])
        }
        column = f"{arm.horizons[-1]} steps" if name == "anytime_cosine" else "val loss"
        losses = [float(row[column]) for row in rows if row["method"].removesuffix(", cosine") == arm.label]
        assert sorted(losses) == pytest.approx(sorted(each["val/loss"] for each in summaries), rel=1e-5)


@pytest.mark.slow
def test_an_arm_can_sweep_the_number_of_steps(tmp_path, reproduce):
    arms = {
        "sf_adamw": {"use": "optimizer=sf_adamw train.steps=4"},
        "adamw": {"use": "optimizer=adamw schedule=cosine", "sweep": "train.steps=2,4"},
    }
    overrides = "dataset=masked device=cpu train.batch_size=20 train.warmup_steps=1 train.eval_every=2"
    study = {"shows": "a sweep", "figures": "anytime", "small": {"use": overrides, "seeds": 1, "arms": arms}}
    (tmp_path / "lengths.yaml").write_text(yaml.safe_dump(study))
    reproduce("lengths.yaml", "--config-dir", PLUGINS, "--figures=out")
    row = next(row for row in read_table(tmp_path / "out" / "losses.csv") if row["method"] == "adamw, cosine")
    summaries = [Run(path).summary for path in tmp_path.glob("results/runs/studies/small/adamw-*")]
    expected = {f"{summary['step']} steps": summary["val/loss"] for summary in summaries}
    assert {column: float(row[column]) for column in ("2 steps", "4 steps")} == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_stopped_study_goes_on_and_its_table_is_that_of_its_printed_commands(tmp_path, runner, reproduce):
    arms = {name: {"use": f"optimizer={name} optimizer.check_every=5"} for name in ("foam", "shampoo")}
    file = write_small_study(tmp_path, "foam_gpt", arms=arms, seeds=[1, 2])
    arguments = [file, "train.steps=200", "train.eval_every=50", "--output", "my runs", "--figures", "figures"]
    process = start_study(tmp_path, *arguments)
    while process.poll() is None and not any(tmp_path.glob("my runs/small/timed-foam_gpt/shampoo*/metrics.jsonl")):
        time.sleep(0.01)
    os.kill(process.pid, signal.SIGTERM)
    assert "Repeat the command" in process.communicate(timeout=100)[0] and process.returncode == 143
    (first,) = map(Run, tmp_path.glob("my runs/small/timed-foam_gpt/foam*"))
    before = first.read_files()
    reproduce(*arguments)
    assert first.read_files() == before

    for line in reproduce(*arguments, "--dry-run").splitlines()[1:]:
        *overrides, _ = shlex.split(line.removeprefix("OMP_NUM_THREADS=1 python -m runner "))
        runs = runner(*overrides).runs
    losses = [run.summary["val/loss"] for run in runs]  # foam's two seeds, then Shampoo's
    foam, shampoo = read_table(tmp_path / "figures" / "results.csv")
    assert float(foam["val loss"]) == pytest.approx(sum(losses[:2]) / 2, rel=1e-5)
    assert float(shampoo["above the first row"]) == pytest.approx((sum(losses[2:]) - sum(losses[:2])) / 2, abs=1e-5)
    fractions = float(foam["refreshed left"]) + float(foam["refreshed right"])
    assert fractions == pytest.approx(sum(run.summary["foam/refresh_rate"] for run in runs[:2]))
    assert shampoo["refreshed left"] == shampoo["refreshed right"] == "1.0"
    assert "train.steps=200" in (tmp_path / "figures" / "README.md").read_text()


@pytest.mark.slow
def test_a_user_study_needs_one_scale_and_takes_plug_ins(tmp_path, reproduce):
    scale = {
        "use": "dataset=masked device=cpu train.steps=5",
        "seeds": [1],
        "arms": {"own": {"use": "optimizer=their_sf"}},
    }
    (tmp_path / "own.yaml").write_text(yaml.safe_dump({"shows": "mine", "figures": "ablation", "paper": scale}))
    reproduce("own.yaml", "--config-dir", PLUGINS, "--figures=figures")
    (run,) = map(Run, tmp_path.glob("results/runs/studies/paper/their_sf-*"))
    (row,) = read_table(tmp_path / "figures" / "results.csv")
    assert float(row["val loss"]) == pytest.approx(run.summary["val/loss"], rel=1e-5)
    assert "no small scale" in reproduce("own.yaml", "--scale=small", status=1)


@pytest.mark.slow
@pytest.mark.usefixtures("synthetic_trials")
def test_a_study_on_two_ranks(tmp_path, reproduce):
    file = write_small_study(tmp_path, "sf_ablation", arms={"only": {"use": "optimizer=sf_normuon"}})
    reproduce(file, "--ranks=2", "--figures=figures")
    assert list_provenance_values(load_result_file(tmp_path / "figures"), "hardware", "ranks") == ["2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [("model.heads=5", "ended with status 1"), ("train.max_minutes=1e-9", "before its last step")],
)
def test_a_run_without_a_result_ends_the_study(tmp_path, reproduce, override, message):
    assert message in reproduce(write_small_study(tmp_path, "sf_ablation"), override, "--figures=figures", status=1)
    assert not (tmp_path / "figures").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["anytme"], "Choose from: anytime"),
        (["anytime", "train.stps=3"], "Did you mean train.steps?"),
        (["anytime", "train.steps=3"], "leave out train.steps"),
        (["anytime_cosine", "train.steps=3"], "cannot take train.steps=3"),
        (["foam_vit", "optimizer=sgd"], "cannot take optimizer=sgd"),
        (["foam_vit", "train.clip=1,2"], "cannot take train.clip=1,2"),
        (["foam_vit", "optimizer.lr=0"], "optimizer.lr must start"),
        (["foam_proxy", "seed=1"], "trains no model"),
    ],
)
def test_bad_input_is_named(reproduce, tmp_path, arguments, message):
    assert message in reproduce(*arguments, status=1)
    assert not list(tmp_path.iterdir())


def test_a_redraw_with_no_data_is_named(reproduce, tmp_path):
    (tmp_path / "own.yaml").write_text("{shows: mine, figures: ablation}")
    assert "no data.json in nowhere" in reproduce("own.yaml", "--redraw", "--figures=nowhere", status=1)


def test_the_list_gives_every_study_and_its_cost(reproduce):
    out = reproduce()
    for name in study.list_study_names():
        values = yaml.safe_load((study.STUDY_DIRECTORY / f"{name}.yaml").read_text())
        costs = [f"{scale}: {values[scale]['cost']}" for scale in ("small", "paper") if scale in values]
        listed = " ".join([name, values["shows"], *costs])
        assert " ".join(listed.split()) in " ".join(out.split())


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINING)
def test_paper_configs_build_their_model_and_optimizer(name, tmp_path):
    sizes = {"gpt_125m_fineweb": 123_568_128, "gpt_247m_wikitext103": 247_357_440, "vit_s16_imagenet": 22_050_664}
    paper_study = study.load_study(name)
    (spec,) = study.build_specs(paper_study, name, paper_study.paper, [], [], tmp_path, None).values()
    for job in (job for arm in spec.arms for job in spec.build_jobs(arm, None)):
        last_values = [f"{text.partition('=')[0]}={text.rpartition(',')[2]}" for text in job.sweep]
        config = compose_config([*job.overrides, *last_values])
        text = "context" in config.dataset
        shape = {"vocab_size": 50257} if text else {"classes": 1000, "channels": 3, "image_size": 224}
        with torch.device("meta"):
            model = ComponentFactory("model", config.model).build(**shape)
        optimizer = build_optimizer(ComponentFactory("optimizer", config.optimizer), config, model, group=None)
        size = sum(p.numel() for group in optimizer.param_groups for p in group["params"])
        assert size == sizes[job.overrides[0].removeprefix("experiment=")]
        tokens = config.train.steps * config.train.batch_size * config.dataset.get("context", 0)
        assert tokens <= (config.dataset.get("max_tokens") or tokens)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_committed_results_are_fair_and_redraw_to_the_same_text(reproduce, tmp_path, name):
    committed = ROOT / "results" / name
    assert "gets a copy" in reproduce(name, "--redraw", "--figures", "new/figures")
    assert (tmp_path / "new/figures/README.md").read_text() == (committed / "README.md").read_text()
    result = load_result_file(committed)
    assert result.overrides == []
    if name in TRAINING:
        (comparison,) = result.comparisons
        assert len({len(arm.search.trials) for arm in comparison.arms}) == 1
        assert not any(arm.search.boundary_keys for arm in comparison.arms)
        groups = [group for each in group_by_length(comparison) for group in each.groups]
        assert all([run.seed for run in group.runs] == [1, 2, 3] for group in groups)
        fingerprints = [run.summary["provenance"]["fingerprints"] for arm in comparison.arms for run in arm.runs]
        (corpus,) = {fingerprint["data"] for fingerprint in fingerprints}
        assert command.describe_corpus_change(result, committed) is None
        for fingerprint in fingerprints:
            fingerprint["data"] = "newer"
        assert f"(newer) differs from that of {committed} ({corpus})" in command.describe_corpus_change(
            result, committed
        )
        arms = study.load_study(name).small.arms
        assert {arm.label for arm in comparison.arms} == set(arms)
        for figure_arms in group_by(
            arms, lambda arm: name == "sf_decay" and arm.startswith("sf_adamw")
        ):  # in one figure
            assert len({get_marker_style(arm)["color"] for arm in figure_arms}) == len(figure_arms)
        assert reproduce(name, "--dry-run").count("the first of") == len(comparison.arms)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sf_ablation", "sf_vit"])
def test_a_released_result_file_is_migrated_and_redrawn(reproduce, tmp_path, name):
    """Never regenerate the files in tests/format2/studies. The committed results hold the same runs."""
    shutil.copy(ROOT / "tests" / "format2" / "studies" / name / RESULT_FILE, tmp_path)
    reproduce(name, "--redraw", "--figures", tmp_path)
    assert (tmp_path / "README.md").read_text() == (ROOT / "results" / name / "README.md").read_text()


@pytest.mark.parametrize("name", sorted(set(TRAINING) - {"anytime_cosine"}))
def test_committed_differences_are_from_the_first_row(name):
    first, *others = read_table(ROOT / "results" / name / "results.csv")
    expected = [float(row["val loss"]) - float(first["val loss"]) for row in others]
    assert [float(row["above the first row"]) for row in others] == pytest.approx(expected, abs=1e-5)


def test_committed_results_are_small():
    files = [path for name in study.list_study_names() for path in (ROOT / "results").glob(f"{name}/*")]
    assert sum(path.stat().st_size for path in files) < 8e6
