"""The optimizers under DDP and FSDP2, in loops like a user's."""

from pathlib import Path

import pytest

from tests import forked

pytestmark = pytest.mark.slow


def run_script(rank_count, script, *arguments):
    status, out, err = forked.run_torchrun(rank_count, Path(__file__).parent / script, *arguments)
    assert status == 0, out + err
    return out


def test_ddp_distributes_the_state_and_matches_one_process():
    assert run_script(2, "ddp_loop.py").count("agrees") == 2 * 6


def test_sharded_parameters_match_one_process_and_resume_on_other_ranks(tmp_path):
    assert run_script(3, "fsdp_loop.py", "save", tmp_path).count("agrees") == 3 * 10
    assert run_script(2, "fsdp_loop.py", "resume", tmp_path).count("agrees") == 2 * 10
