"""The studies that are built on `runner.compare`, and the tests of every study's claims."""

import shlex
import shutil

import numpy as np
import pytest
import yaml
from scipy import stats

from runner.compare import __main__ as compare
from runner.report.result import RESULT_FILE, ComparisonResult, RunRecord
from runner.reproduce import study
from runner.reproduce.claims import build_claims_table
from runner.reproduce.comparison_figures import build_ranking_figures
from runner.reproduce.page import write_study_page
from runner.reproduce.result_file import load_result_file
from runner.reproduce.study import Claim
from tests.conftest import IMAGE_RUN, ROOT, TEXT_RUN, Run
from tests.runner.reproduce.test_reproduce import read_table, reproduce  # noqa: F401

COLD_START_STUDIES = ["anytime", "rivals", "sf_vit", "transfer"]
TINY = [text for text in TEXT_RUN if not text.startswith("train.steps")]


def write_study(directory, figures, entries, parts):
    fixed = "optimizer.lr=0.01 optimizer.weight_decay=0.1 optimizer.betas=[0.9,0.95]"  # each trial costs a process
    entries = {label: f"{use} {fixed}" for label, use in entries.items()}
    small = {"use": shlex.join([*TINY, "device=cpu"]), "trials": 1, "seeds": 2, "entries": entries, "parts": parts}
    (directory / "own.yaml").write_text(
        yaml.safe_dump({"shows": "", "figures": figures, "small": small}, sort_keys=False)
    )
    return ["own.yaml", "--figures=figures", "--output=runs"]


@pytest.mark.slow
def test_a_moving_average_is_judged_as_one_run_and_wsds_constant_phase_counts_once(tmp_path, reproduce):  # noqa: F811
    entries = {
        "average": "optimizer=adamw schedule=constant train.ema=0.7",
        "wsd": "optimizer=adamw schedule=wsd",
    }
    reproduce(*write_study(tmp_path, "horizons", entries, {"text": {"horizons": [10, 20]}}))
    average, wsd = read_table(tmp_path / "figures" / "text-losses.csv")
    assert (average["steps for all"], wsd["steps for all"]) == ("20", str(16 + 4 + 2))
    runs = [run for run in map(Run, tmp_path.glob("runs/small/compare/final/adamw*")) if "val/loss_ema" in run.summary]
    on_the_way = [row["val/loss_ema"] for run in runs for row in run.read_records() if row["step"] == 10]
    assert len(runs) == 2 and float(average["10 steps"]) == pytest.approx(np.mean(on_the_way), rel=1e-5)


@pytest.mark.slow
def test_an_added_optimizer_is_tuned_and_ranked_and_parts_add_up(tmp_path, reproduce):  # noqa: F811
    parts = {"short": {"use": "train.steps=4"}, "long": {"use": "train.steps=8"}}
    entries = {"adamw": "optimizer=adamw", "sf_adamw": "optimizer=sf_adamw"}
    arguments = [*write_study(tmp_path, "rivals", entries, parts), "optimizer.lr=0.01", "optimizer.betas=[0.9,0.95]"]
    reproduce(*arguments, "--part=long")
    arguments += ["--part=short", "--add=ademamix"]  # whose weight decay is left to tune
    reproduce(*arguments)
    assert len(read_table(tmp_path / "figures" / "long-ranking.csv")) == 2
    ranking = {row["method"]: float(row["val loss"]) for row in read_table(tmp_path / "figures" / "short-ranking.csv")}
    assert list(ranking.values()) == sorted(ranking.values())

    finals = [run.summary for run in map(Run, tmp_path.glob("runs/small/compare/final/ademamix*"))]
    assert ranking["ademamix"] == pytest.approx(np.mean([run["val/loss"] for run in finals]), rel=1e-5)
    command = compare.build_parser().parse_intermixed_args(
        shlex.split(reproduce(*arguments, "--dry-run").splitlines()[-1])[3:]
    )
    assert [label for label, _ in command.entry] == list(entries) and {"ademamix", "train.steps=4"} <= {*command.words}


@pytest.mark.slow
def test_a_study_across_widths(tmp_path, reproduce):  # noqa: F811
    entries = {"adamw": "optimizer=adamw", "sf_adamw": "optimizer=sf_adamw"}
    reproduce(
        *write_study(tmp_path, "transfer", entries, {"width": {"use": "train.steps=4", "across": "model.width=8,16"}})
    )
    runs = [run.summary for run in map(Run, tmp_path.glob("runs/small/compare/untimed/adamw*"))]
    narrow = [run["val/loss"] for run in runs if run["settings"]["model"]["width"] == 8]
    assert float(read_table(tmp_path / "figures" / "width-losses.csv")[0]["model.width=8"]) == pytest.approx(
        np.mean(narrow), rel=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", COLD_START_STUDIES)
def test_both_scales_compose_and_committed_results_redraw_to_the_same_text(tmp_path, reproduce, name):  # noqa: F811
    for scale in ("small", "paper") if name == "sf_vit" else ("small",):
        out = reproduce(name, "--dry-run", f"--scale={scale}")
        assert out.count("python -m runner.compare") == len(getattr(study.load_study(name), scale).parts)
    shutil.copy(ROOT / "results" / name / RESULT_FILE, tmp_path)
    reproduce(name, "--redraw", "--figures", tmp_path)
    assert (tmp_path / "README.md").read_text() == (ROOT / "results" / name / "README.md").read_text()


@pytest.mark.slow
def test_accuracy_on_the_way_is_kept(runner):
    run = runner(*IMAGE_RUN).run
    steps, kept = RunRecord.from_directory(run.directory).to_run().get_series("val/accuracy")
    logged = {row["step"]: row["val/accuracy"] for row in run.read_records() if "val/accuracy" in row}
    del logged[0]  # reports leave out the scores of random weights
    assert dict(zip(steps, kept, strict=True)) == pytest.approx(logged, rel=1e-5) and len(logged) > 1


def load_with_divergence(name, label, step, seeds):
    """The committed result, in which this arm's runs of these seeds get no further than `step`."""
    result = load_result_file(ROOT / "results" / name)
    for run in (run for each in result.comparisons for arm in each.arms if arm.label == label for run in arm.runs):
        if run.summary["settings"]["seed"] in seeds and run.summary["step"] > step:
            count = sum(each <= step for each in run.curves["step"])
            run.curves = {metric: values[:count] for metric, values in run.curves.items()}
            run.summary |= {"status": "diverged", "step": step}
    return result


@pytest.mark.slow
@pytest.mark.parametrize(("index", "arm"), [(0, "adamw"), (1, "sf_adamw")])
def test_a_seed_that_diverges_between_horizons_counts_only_at_the_later_ones(tmp_path, index, arm):
    load_with_divergence("sf_vit", arm, 300, [1]).save(tmp_path)
    write_study_page(tmp_path, [])
    row, committed_row = (
        read_table(directory / "vision-losses.csv")[index] for directory in (tmp_path, ROOT / "results/sf_vit")
    )
    assert row["200 steps"] == committed_row["200 steps"] and not row["seconds for all"]
    assert row["400 steps"] == row["600 steps"] == "1 of 5 seeds diverged"


@pytest.mark.slow
def test_a_baseline_with_a_diverged_seed_is_not_tied_and_sets_no_target():
    _, ranking = build_ranking_figures(load_with_divergence("rivals", "adamw", 100, [1]).comparisons[0])
    assert (ranking.rows[-1]["method"], ranking.rows[-1]["rank"]) == ("adamw", "behind")
    assert {row["steps to its loss"] for row in ranking.rows} == {"no loss to reach"}


@pytest.mark.slow
def test_a_claim_holds_against_an_arm_that_diverges():
    claims = [Claim(says="", of="adamw", against="foam"), Claim(says="", of="foam", against="adamw")]
    rows = build_claims_table(claims, load_with_divergence("foam_gpt", "foam", 100, [1, 2, 3]).comparisons).rows
    assert [row["holds here?"] for row in rows] == ["yes", "no"]


@pytest.mark.slow
def test_a_claim_between_two_values_tests_the_change_in_the_gap():
    longest = {arm.label: arm for arm in load_result_file(ROOT / "results/sf_vit").comparisons[0].arms}
    sources = {("a", "4"): "sf_normuon", ("b", "4"): "adamw", ("a", "64"): "sf_adamw", ("b", "64"): "adamw"}
    arms = [
        longest[source].model_copy(update={"label": label, "value": value, "horizons": [600]})
        for (label, value), source in sources.items()
    ]
    data = [ComparisonResult(part="vision", arms=arms)]
    a4, b4, a64, b64 = (np.array([run.summary["val/loss"] for run in arm.runs]) for arm in arms)
    low, high = stats.ttest_rel(a4 - b4, a64 - b64).confidence_interval()
    (row,) = build_claims_table([Claim(says="", of="a", against="b", part="vision", between=("4", "64"))], data).rows
    assert (row["difference"], row["holds here?"]) == (f"−{-(low + high) / 2:.4f} ± {(high - low) / 2:.4f}", "yes")


@pytest.mark.slow
@pytest.mark.parametrize("margin", [-0.05, 0.0, 0.013, 0.05])
def test_a_claims_verdict_is_that_of_a_paired_t_test(margin):
    """The training loss, so that no answer needs a margin for tuning."""
    (comparison,) = load_result_file(ROOT / "results/foam_gpt").comparisons
    foam, *_, adamw = ([run.summary["train/loss"] for run in arm.runs] for arm in comparison.arms)
    margin += np.mean(foam) - np.mean(adamw)
    test = stats.ttest_rel(np.array(foam) - margin, adamw)
    claim = Claim(says="", of="foam", against="adamw", metric="train/loss", margin=margin)
    (row,) = build_claims_table([claim], [comparison]).rows
    assert row["holds here?"] == ("cannot tell" if test.pvalue >= 0.05 else "yes" if test.statistic < 0 else "no")


@pytest.mark.parametrize(
    ("of", "against", "margin", "expected_if_converged", "expected"),
    [
        ("sf_normuon", "no momentum", 0, "yes", "cannot tell"),
        ("no momentum", "sf_normuon", 0, "no", "cannot tell"),
        ("sf_normuon", "no momentum", 0.01, "yes", "cannot tell"),
        ("sf_normuon", "no momentum", 0.05, "yes", "yes"),
        ("sf_normuon", "no momentum", -0.5, "no", "no"),
    ],
)
def test_a_claimed_lead_must_exceed_what_an_unconverged_search_could_gain(
    of, against, margin, expected_if_converged, expected
):
    """The lead is 0.055 ± 0.019, over a search that had not converged."""
    data = load_result_file(ROOT / "results/sf_ablation").comparisons
    claims, converged = [Claim(says="", of=of, against=against, margin=margin)], [data[0].model_copy(deep=True)]
    for arm in converged[0].arms:
        arm.search.remaining_gain = 0.002
    answers = [build_claims_table(claims, each).rows[0]["holds here?"] for each in (converged, data)]
    assert answers == [expected_if_converged, expected]


def test_every_committed_study_tests_all_its_claims_and_is_linked_from_the_overview():
    tested = [
        (path.parent.name, row["claim"]) for path in ROOT.glob("results/*/claims.csv") for row in read_table(path)
    ]
    committed = [path.parent for path in ROOT.glob(f"results/*/{RESULT_FILE}")]
    declared = [(path.name, claim.statement) for path in committed for claim in study.load_study(path.name).claims]
    assert sorted(declared) == sorted(tested)  # none was left out for lack of data
    overview = (ROOT / "results/README.md").read_text()
    assert [path.name for path in committed if f"]({path.name}/README.md" not in overview] == []
