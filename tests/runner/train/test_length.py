"""`train.tokens`, `train.tokens_per_parameter` and `train.epochs` are converted to steps."""

import csv
import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import load
from runner.data.text.stdlib import load_stdlib
from runner.report.build import write_report
from runner.train.length import compute_total_steps
from tests.conftest import TEXT_RUN

TEXT_WITHOUT_STEPS = [argument for argument in TEXT_RUN if not argument.startswith("train.steps")]


@pytest.mark.slow
def test_length_in_tokens_or_epochs_identifies_the_same_run_as_steps(runner):
    eval_every = "train.eval_every=${train.steps}"  # must be resolved after the conversion
    reference = runner(*TEXT_WITHOUT_STEPS, "optimizer=adamw", eval_every, "train.steps=11").run
    epochs = 10.5 * 6 / load_stdlib(16).train_size
    per_parameter = 10.5 * 6 * 16 / sum(p.numel() for p in load(reference.directory).parameters())
    token_lengths = f"train.tokens={10 * 6 * 16 + 1}", "train.tokens=1.056e3"
    for length in (*token_lengths, f"train.tokens_per_parameter={per_parameter}", f"train.epochs={epochs}"):
        outcome = runner(*TEXT_WITHOUT_STEPS, "optimizer=adamw", eval_every, length)
        assert "already finished at step 11" in outcome.out and outcome.run == reference
    assert "step 11/11:" in runner(*TEXT_WITHOUT_STEPS, length, output="separate").out


@given(size=st.integers(1, 10**6), batch_size=st.integers(1, 999), tenths=st.integers(0, 300))
def test_epochs_are_rounded_up_to_the_next_step(size, batch_size, tenths):
    train = SimpleNamespace(tokens=None, tokens_per_parameter=None, epochs=tenths / 10, batch_size=batch_size)
    steps = compute_total_steps(train, SimpleNamespace(train_size=size), parameter_count=0)
    assert 10 * (steps - 1) * batch_size < tenths * size <= 10 * steps * batch_size


@pytest.mark.slow
def test_the_report_compares_batch_sizes_at_equal_tokens(runner):
    outcome = runner("-m", *TEXT_WITHOUT_STEPS, "train.tokens=1000", "train.batch_size=4,7,16")
    runner(*TEXT_RUN, "train.batch_size=3")  # another budget
    runner(*TEXT_RUN, "train.steps=0")
    page, excluded = write_report(outcome.output, max_figures=1)
    rows = list(csv.DictReader((page.parent / "batch-sizes1-losses.csv").read_text().splitlines()))
    assert [(int(row["batch size"]), int(row["steps"])) for row in rows] == [
        (n, math.ceil(62.5 / n)) for n in (4, 7, 16)
    ]
    losses = {run.summary["settings"]["train"]["batch_size"]: run.summary["val/loss"] for run in outcome.runs}
    assert [float(row["val loss"]) for row in rows] == [losses[4], losses[7], losses[16]]
    assert not excluded and "0 steps" in page.read_text() and not list(page.parent.glob("batch-sizes2*"))
