"""`python -m runner.compare`, on a regression that trains in moments."""

import csv
import math
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from runner.compare import __main__ as command
from runner.compare.specification import Arm, ComparisonSpec
from runner.report.figures.diagnostics import plot_diagnostics
from runner.reproduce.result_file import load_result_file
from runner.tuning.launcher import Launcher, is_numerical_failure
from tests.conftest import PLUGINS, Run
from tests.runner.tracking.offline_runs import read_offline_run, read_tables

WORKLOAD = ["dataset=masked", "device=cpu", "precision=fp64", "train.batch_size=20", "train.warmup_steps=2"]
WORKLOAD.append("diagnostics.every=0")  # its figures take longer to draw than these runs take to train
ONLY_THE_RATE = ["--fix=betas", "--fix=weight_decay", "--trials=5"]
OPTIMIZERS = """
import os
from pathlib import Path

import torch

def small_units(params, lr, betas, weight_decay):
    assert lr > 2e-5, 'too small'
    return torch.optim.AdamW(params, lr / 32, tuple(betas), weight_decay=weight_decay, fused=True)

def sluggish(params):
    return torch.optim.SGD(params, 1e-6)

def faulty(params, lr, fault, seed, momentum=0):
    if fault == "cuda" and lr > 0.02:
        raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(handle)`")
    if fault in ("rivals.py", "optimizer/faulty.yaml") and seed == 1:
        with Path(__file__).parent.joinpath(fault).open("a") as file:
            file.write("momentum: 0.5\\n")
    if fault == "notes.txt" and seed == 1:
        Path(fault).write_text("other words " * 400)
    if fault == "log_gpu":
        with open("gpus.txt", "a") as file:
            print(seed, os.environ["ANYTIME_RUNNER_FIRST_GPU"], file=file)
    optimizer = torch.optim.SGD(params, lr, momentum)
    if fault == "overflow" and seed == 2:
        optimizer.register_step_pre_hook(lambda *_: 10.0**400)
    return optimizer

def per_step(params, lr, total_steps, scale):
    return torch.optim.SGD(params, lr * scale / total_steps)
"""


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    """In this process, whose fork server has already imported torch."""
    plugin_directory = shutil.copytree(PLUGINS, tmp_path / "mine")
    (plugin_directory / "rivals.py").write_text(OPTIMIZERS)
    keys = "lr: 1e-3\nbetas: [0.9, 0.95]\nweight_decay: 0.1\n"
    (plugin_directory / "optimizer" / "copy.yaml").write_text(f"_target_: rivals.small_units\n{keys}")
    (plugin_directory / "optimizer" / "sluggish.yaml").write_text("_target_: rivals.sluggish\n")
    (plugin_directory / "optimizer" / "faulty.yaml").write_text(
        "_target_: rivals.faulty\nlr: 0.01\nfault: null\nseed: ${seed}\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run_command(*arguments, status=0):
        assert command.main([*arguments, "--config-dir=mine", "--output=out"]) == status, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run_command


def read_table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_mtimes(directory):
    return {path.parent.name: path.stat().st_mtime_ns for path in directory.glob("*/*/summary.json")}


@pytest.mark.slow
def test_a_copy_in_other_units_is_level_a_sluggish_one_is_worse_and_only_what_is_new_is_trained(compare, tmp_path):
    arguments = [*WORKLOAD, "train.steps=30", *ONLY_THE_RATE, "--seeds=4"]
    compare("adamw", "copy", *arguments)
    before = read_mtimes(tmp_path / "out")
    out = compare("adamw", "copy", "sluggish", *arguments)
    after = read_mtimes(tmp_path / "out")
    assert before.items() <= after.items() and {name.split("-")[0] for name in after.keys() - before} == {"sluggish"}

    rows = read_table(tmp_path / "out" / "verdicts.csv")
    assert list(rows[0]) == ["optimizer", "against", "steps", "difference", "ci95", "p", "verdict"]
    assert [(row["optimizer"], row["against"], row["verdict"]) for row in rows] == [
        ("copy", "adamw", "cannot tell"),
        ("sluggish", "adamw", "worse"),
        ("sluggish", "copy", "worse"),
    ]
    assert (float(rows[0]["difference"]), float(rows[0]["p"])) == (0, 1) and "sluggish is worse than AdamW" in out
    assert "sluggish's learning rate was not tuned" in out and "counts as diverged" in out
    finals = [Run(path).summary for path in sorted((tmp_path / "out" / "final").glob("[as]*"))]
    assert [each["settings"]["seed"] for each in finals] == [1, 2, 3, 4] * 2
    assert {each["settings"]["schedule"]["name"] for each in finals} == {"linear"}
    losses = [each["val/loss"] for each in finals]
    assert float(rows[1]["difference"]) == pytest.approx((sum(losses[4:]) - sum(losses[:4])) / 4)
    assert (tmp_path / "out" / "30steps-results.tex").read_text().count("\\textbf") == 2
    assert not list((tmp_path / "out" / "trials").glob("*/checkpoint.pt"))

    with (tmp_path / "mine" / "rivals.py").open("a") as file:
        file.write("EDITED = True\n")
    compare("sluggish", "adamw", *arguments)
    edited = read_mtimes(tmp_path / "out")
    assert (
        after.items() <= edited.items() and [name.split("-")[0] for name in edited.keys() - after] == ["sluggish"] * 4
    )


@pytest.mark.slow
def test_horizons_variants_and_transfer(compare, tmp_path):
    entry = ["--entry", "adamw, wsd", "optimizer=adamw schedule=wsd optimizer.lr=0.03"]
    compare(*entry, "sf_adamw", *WORKLOAD, *ONLY_THE_RATE, "--seeds=2", "--horizons=7,12", "--across=train.clip=1,0.01")
    rows = read_table(tmp_path / "out" / "verdicts.csv")
    assert [(row["optimizer"], row["against"], row["train.clip"], row["steps"]) for row in rows] == [
        ("sf_adamw", "adamw, wsd", value, steps) for value in ("1", "0.01") for steps in ("7", "12")
    ]
    runs = [Run(path) for path in (tmp_path / "out" / "final").glob("*steps*")]
    clipped = [run for run in runs if run.summary["settings"]["train"]["clip"] == 1]
    free = [run for run in clipped if run.summary["schedule_free"]]
    assert [run.summary["step"] for run in free] == [12, 12]  # one run serves both horizons
    early = [row["val/loss"] for run in free for row in run.read_records() if row["step"] == 7]
    short = [run.summary for run in clipped if run.summary["step"] == 7]
    assert {(each["settings"]["schedule"]["name"], each["settings"]["optimizer"]["lr"]) for each in short} == {
        ("wsd", 0.03)
    }
    assert float(rows[0]["difference"]) == pytest.approx((sum(early) - sum(each["val/loss"] for each in short)) / 2)
    costs = [float(row["cost of not tuning again"]) for row in read_table(tmp_path / "out" / "transfer-settings.csv")]
    assert costs[:3] == [0, 0, 0]  # the variant is not tuned, and the first value keeps its own settings
    assert {path.name for path in (tmp_path / "out").glob("transfer-*.png")} == {
        f"transfer-{name}.png" for name in ("rates", "best-rate", "lead", "cost")
    }


@pytest.mark.slow
def test_wsd_branches_equal_unbroken_runs_and_their_cost_is_what_was_trained(compare, runner, tmp_path):
    settings = ["optimizer=adamw", "schedule=wsd", "optimizer.lr=0.03", "train.log_every=5"]
    arguments = ["--entry", "wsd", " ".join(settings), "sf_adamw", *WORKLOAD, "--fix=lr", "--fix=betas"]
    arguments += ["--horizons=20,30", "--trials=1", "--seeds=2"]
    compare(*arguments)
    rows = read_table(tmp_path / "out" / "cost-steps.csv")
    assert [list(row.values()) for row in rows] == [["wsd", "34", "34"], ["sf_adamw", "30", "30"]]
    assert not [*tmp_path.glob("out/*/*/checkpoint-step*"), *tmp_path.glob("out/*/adamw*/model-step*")]

    for arm in load_result_file(tmp_path / "out").comparisons[0].arms[:2]:
        (steps,), record = arm.horizons, arm.runs[0]
        unbroken = ["--config-dir=mine", *WORKLOAD, *settings, f"train.steps={steps}", "tuned=none"]
        expected = runner(*unbroken, "seed=1", f"train.eval_every={steps // 10}", output=f"final{steps}").run
        run = Run(tmp_path / "out" / "final" / record.run_name)
        assert run.read_records()[0]["step"] == {20: 16, 30: 0}[steps]
        torch.testing.assert_close(run.weights, expected.weights, rtol=0, atol=0)
        for metric in ("step", "val/loss", "examples"):
            values = [row.get(metric) for row in expected.read_records()]
            assert record.curves[metric] == [value and float(f"{value:.6g}") for value in values]
        assert arm.search.best_trial.loss == runner(*unbroken, output=f"trial{steps}").run.summary["val/loss"]

    before = read_mtimes(tmp_path / "out")
    shutil.rmtree(tmp_path / "out" / ".sweeps" / "finished")  # as after an edit to any YAML file
    compare(*arguments)
    assert read_mtimes(tmp_path / "out") == before


@pytest.mark.slow
def test_tuned_at_one_width_the_settings_are_carried_and_the_length_follows_the_size(compare, tmp_path):
    workload = ["dataset.context=8", "dataset.val_tokens=256", "train.batch_size=16", "train.warmup_steps=11"]
    workload += ["device=cpu", "model.layers=1", "diagnostics.every=0", "train.tokens_per_parameter=0.5"]
    options = ["--across=model.width=8,16", "--tune-at=16", "--fix=lr", "--fix=betas", "--trials=2", "--seeds=2"]
    out = compare("adamw", "--entry", "constant", "optimizer=adamw schedule=constant", *workload, *options)
    trials, finals = ([Run(path) for path in (tmp_path / "out" / name).glob("*steps*")] for name in ("trials", "final"))
    assert [run.summary["settings"]["model"]["width"] for run in trials] == [16] * 4 and len(finals) == 8
    assert all(sum("val/loss" in row for row in run.read_records()) == 1 for run in trials)
    for run in finals:
        settings = run.summary["settings"]
        peers = [each.summary for each in trials if each.summary["settings"]["schedule"] == settings["schedule"]]
        assert settings["optimizer"] == min(peers, key=lambda summary: summary["val/loss"])["settings"]["optimizer"]
        assert settings["scaling"] == {"base_width": 16}
        assert run.summary["step"] == math.ceil(0.5 * run.summary["parameter_count"] / (8 * 16))
        assert settings["train"]["eval_every"] == run.summary["step"] // 10

    rows = read_table(tmp_path / "out" / "compute-losses.csv")
    assert [row["size"] for row in rows] == ["model.width=8", "model.width=16"] * 2
    assert {float(row["FLOPs"]) for row in rows} == {run.summary["flops"] for run in finals}
    warnings = [line.partition(",")[0] for line in out.splitlines() if "ends within its 11 warm-up steps" in line]
    assert warnings == ["Warning (model.width=8"]
    assert "tuned at 16" in out and "we cannot tell whether the lead grows or shrinks" in out
    assert {path.name for path in (tmp_path / "out").glob("transfer-*")} == {"transfer-lead.png", "transfer-lead.pdf"}


@pytest.mark.parametrize(
    ("overrides", "across", "expected"),
    [
        ([], "model.width=8,16", 16),
        (["scaling.base_width=8"], "model.width=8,16", 8),
        (["scaling.base_width=null"], "model.width=8,16", None),
        ([], "train.batch_size=8,16", None),
    ],
)
def test_tune_at_sets_the_base_width_only_across_widths_and_unless_it_is_given(tmp_path, overrides, across, expected):
    arm, directories = Arm.from_optimizer("adamw"), {"trial_directory": tmp_path, "final_directory": tmp_path}
    spec = ComparisonSpec(arms=[arm], overrides=overrides, seeds=[1], across=across, tune_at="16", **directories)
    (job,) = spec.build_jobs(arm, "8")
    assert job.config_values["scaling.base_width"] == expected and not spec.is_tuned(job)


@pytest.mark.slow
def test_killed_halfway_and_repeated_it_gives_the_same_verdicts(compare, tmp_path, monkeypatch):
    arguments = ["adamw", "sgd", *WORKLOAD, "train.steps=30", "optimizer.lr=0.03", "--fix=weight_decay", "--trials=2"]
    arguments.append("--seeds=2")
    line = [sys.executable, "-m", "runner.compare", *arguments, "--config-dir=mine", "--output=out"]
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, start_new_session=True)
    while process.poll() is None and len(read_mtimes(tmp_path / "out")) < 4:
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    compare(*arguments)
    repeated = (tmp_path / "out").rename(tmp_path / "repeated")
    compare(*arguments)
    assert (repeated / "verdicts.csv").read_text() == (tmp_path / "out" / "verdicts.csv").read_text()

    commands, run_process = [], Launcher._run_process
    monkeypatch.setattr(Launcher, "_run_process", lambda *args: commands.append(args[2]) or run_process(*args))
    compare(*arguments)
    assert ["train.steps=0" in command for command in commands] == [True, True]  # only the check of each arm
    assert (repeated / "verdicts.csv").read_text() == (tmp_path / "out" / "verdicts.csv").read_text()


@pytest.mark.slow
def test_numerical_exception_in_a_final_run_is_a_diverged_seed(compare, tmp_path):
    entry = ["--entry", "faulty", "optimizer=faulty optimizer.fault=overflow"]
    out = compare("sluggish", *entry, *WORKLOAD, "train.steps=4", "--fix=lr", "--seeds=2")
    (row,) = read_table(tmp_path / "out" / "verdicts.csv")
    assert "faulty diverged on 1 of 2 seeds" in out and row["difference"] == "inf"


@pytest.mark.slow
def test_the_trace_is_drawn_and_one_wandb_run_has_the_verdicts_and_figures(compare, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")  # the system monitor can query a cloud's metadata service
    monkeypatch.setattr("runner.report.comparison_page.plot_diagnostics", lambda *args: plot_diagnostics(*args)[:1])
    entry = ["--entry", "faster", "optimizer=faulty optimizer.lr=0.01 wandb.mode=disabled"]
    compare(*entry, "sluggish", *WORKLOAD[:-1], "train.steps=4", "wandb.mode=offline", "--seeds=2")
    _, _, files = read_offline_run(tmp_path / "out")
    ((logged,), (expected,)) = read_tables(files)["table"], read_table(tmp_path / "out" / "verdicts.csv")
    assert logged["verdict"] == expected["verdict"] and logged["difference"] == float(expected["difference"]) > 0
    figures = {path.name for path in (tmp_path / "out").glob("*.png")}
    assert "inside-layers.png" in figures and len(list(files.rglob("*.png"))) == len(figures)


@pytest.mark.slow
def test_repeating_follows_an_edited_interpolation_and_restores_a_deleted_model(compare, tmp_path):
    """The edit leaves the composed config unchanged at seed 0, and the plug-in divides by train.steps."""
    path = tmp_path / "mine" / "optimizer" / "per_step.yaml"
    path.write_text("_target_: rivals.per_step\nlr: 0.01\ntotal_steps: ${train.steps}\nscale: 0\n")
    arguments = ["sluggish", "per_step", *WORKLOAD, "train.steps=4", "--fix=lr", "--seeds=2"]
    compare(*arguments)
    model_path = next(tmp_path.glob("out/final/sluggish-*/model.safetensors"))
    model_path.unlink()
    compare(*arguments)
    assert model_path.exists()

    path.write_text(path.read_text().replace("scale: 0", "scale: ${seed}"))
    compare(*arguments)
    runs = load_result_file(tmp_path / "out").comparisons[0].arms[1].runs
    assert [run.summary["settings"]["optimizer"]["scale"] for run in runs] == [1, 2]


@pytest.mark.slow
def test_a_capped_search_gets_no_verdict_for_a_gap_that_tuning_could_close(compare, tmp_path):
    entries = ["--entry", "faster", "optimizer=adamw optimizer.lr=0.01"]
    entries += ["--entry", "slower", "optimizer=adamw optimizer.lr=0.0095"]
    out = compare(*entries, *WORKLOAD, "train.steps=10", "--trials=1", "--seeds=4")
    (row,) = read_table(tmp_path / "out" / "verdicts.csv")
    assert row["verdict"] == "cannot tell" and abs(float(row["difference"])) > float(row["ci95"])
    assert "had not converged after trial 1: beta1 and weight_decay were not searched" in out and "edge" not in out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "fixed", "message"),
    [
        ("cuda", [], "ended with status 1"),
        ("rivals.py", ["--fix=lr"], "the code of rivals was edited"),
        ("optimizer/faulty.yaml", ["--fix=lr"], "optimizer.momentum of faulty was edited"),
    ],
)
def test_a_device_error_or_an_edit_ends_the_comparison(compare, tmp_path, fault, fixed, message):
    entries = ["sluggish", "--entry", "faulty", f"optimizer=faulty optimizer.fault={fault}"]
    out = compare(*entries, *WORKLOAD, "train.steps=2", "--seeds=2", *fixed, status=1)
    assert message in out and "diverged" not in out and not (tmp_path / "out" / "verdicts.csv").exists()


@pytest.mark.slow
def test_an_edit_to_the_data_ends_the_comparison(compare, tmp_path):
    (tmp_path / "notes.txt").write_text("some words " * 400)
    entries = ["sluggish", "--entry", "faulty", "optimizer=faulty optimizer.fault=notes.txt optimizer.lr=0.01"]
    workload = ["dataset=text", "dataset.path=notes.txt", "dataset.cache=cache", "dataset.context=8", "model.width=8"]
    assert "the data was edited" in compare(*entries, *workload, "train.steps=1", "--seeds=2", status=1)


@pytest.mark.parametrize(
    ("exception_name", "message", "expected"),
    [
        ("_LinAlgError", "linalg.svd: The algorithm failed to converge", True),
        ("RuntimeError", "value cannot be converted to type float without overflow", True),
        ("RuntimeError", "the gradient is NaN", True),
        ("AcceleratorError", "CUDA error: an illegal memory access was encountered. For more info, see", False),
        ("RuntimeError", "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", False),
        ("DistBackendError", "NCCL error: unhandled system error", False),
        ("RuntimeError", "DataLoader worker (pid 7) is killed by signal: Killed.", False),
        ("", "optimizer.lr must not be NaN", False),
    ],
)
def test_only_a_numerical_exception_counts_as_divergence(exception_name, message, expected):
    assert is_numerical_failure(exception_name, message) == expected


@pytest.mark.slow
def test_the_final_runs_of_a_seed_share_a_gpu_and_the_seeds_take_turns(compare, tmp_path):
    entry = "optimizer=faulty optimizer.fault=log_gpu optimizer.lr="
    entries = ["--entry", "first", f"{entry}0.01", "--entry", "second", f"{entry}0.02"]
    compare(*entries, *WORKLOAD, "train.steps=2", "--seeds=2", "--jobs=2")
    assert (tmp_path / "gpus.txt").read_text().splitlines()[-4:] == ["1 1", "1 1", "2 0", "2 0"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adamw"], "two or more"),
        (["adamw", "adamw"], "named twice"),
        (["adamw", "sdg"], "there is no optimizer 'sdg'"),
        (["adamw", "sgd", "seed=3"], "sets seed itself"),
        (["adamw", "sgd", "train.steps=5,6"], "use --across"),
        (["adamw", "sgd", "--across=model.width=16"], "two or more values"),
        (["adamw", "sgd", "--horizons=5", "train.steps=5"], "leave out train.steps"),
        (["adamw", "sgd", "--tune-at=16"], "must be one of the values of --across"),
        (["adamw", "sgd", "--across=model.width=8,32", "--tune-at=16"], "must be one of the values of --across"),
        (["adamw", "sgd", "--across=model.width=8,16", "--tune-at=model.width=8"], "must be one of the values"),
        (["adamw", "sgd", "--horizons=5", "train.tokens_per_parameter=5"], "leave out train.tokens_per_parameter"),
        (["adamw", "sgd", "continue_from=run"], "init_from takes its weights"),
        (["adamw", "sgd", "--tune=tau=2"], "under the key tau"),
        (["adamw", "sgd", "--seeds=1"], "at least 2"),
        (["adamw", "--entry", "wide", "optimizer=adamw model.width=256"], "all entries must share"),
        (["adamw", "sgd", "--tune=train.steps=2"], "all entries must share"),
        (["adamw", "--entry", "no decay", "optimizer.weight_decay=0"], "must name its optimizer"),
        (["adamw", "--entry", "a", "optimizer=sgd train.clip=2", "--across=train.clip=1,3"], "and so does --across"),
    ],
)
def test_bad_input_is_named_before_anything_runs(compare, tmp_path, arguments, message):
    assert message in compare(*arguments, status=1) and not (tmp_path / "out").exists()
