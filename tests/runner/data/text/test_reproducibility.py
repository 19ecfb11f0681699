"""Interruptions, micro-batches and ranks do not change a run on token files, on chats, or on a mixture with text."""

import pytest

from tests.conftest import TEXT_RUN, assert_close, assert_identical
from tests.runner.data.text_helpers import PROSE, format_shard, write_file, write_records
from tests.runner.train.helpers import get_reference_run, interrupt_at_step

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["tokens", "chat", "mixture"])
def arguments(tmp_path_factory, request):
    """Each source has less than the run draws from it, and the responses differ in length."""
    directory = tmp_path_factory.mktemp("sources")
    write_file(directory / "text" / "a.txt", PROSE[:700])
    for index in range(3):
        write_file(directory / "tokens" / f"{index}.bin", format_shard(PROSE.upper().encode()[index::20]))
    write_records(directory / "chat" / "a.jsonl", [{"prompt": f"{n}", "completion": "ab" * n} for n in range(1, 16)])
    sources = [
        f"+dataset.sources.{name}={{type:{name},path:{directory / name}}}" for name in ("text", "tokens", "chat")
    ]
    sources.append("+dataset.sources.chat.weight=1.5")
    data = sources if request.param == "mixture" else [f"dataset.path={directory / request.param}"]
    options = ["dataset.tokenizer=bytes", "dataset.context=32", "dataset.val_fraction=0.2", "precision=fp64"]
    return (*TEXT_RUN, f"dataset={request.param}", *data, *options)


def test_an_interrupted_run_resumes_exactly(runner, arguments):
    for step in (3, 7):
        interrupt_at_step(runner, step, *arguments)
    assert_identical(runner(*arguments).run, get_reference_run(runner, *arguments))


def test_ranks_and_micro_batches_give_the_same_run(runner, arguments):
    run = runner.run_forked(*arguments, "train.micro_batch_size=2", ranks=2).run
    assert_close(run, get_reference_run(runner, *arguments), tolerance=1e-9)
