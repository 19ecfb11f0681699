"""Validates and loads the checkpoint of a previous launch."""

from contextlib import ExitStack

from runner.errors import UserError
from runner.runs import checkpoint, records, summaries
from runner.runs.records import Segment
from runner.runs.run_directories import RunDirectory, lock_directory
from runner.train.evaluation import evaluate_model
from runner.train.trainer import Trainer


def resume_from_checkpoint(trainer: Trainer, directory: RunDirectory) -> list[Segment]:
    """Load the checkpoint into `trainer`, and return its segments. Return [] if it is missing or to be discarded."""
    path, identity = directory.path / records.CHECKPOINT, directory.identity
    if not trainer.world.run_on_rank0_and_broadcast(path.exists):
        return []
    state = checkpoint.load_checkpoint(path, mmap=trainer.experiment.uses_fsdp)
    code_digests = {segment["code"] for segment in state["stretches"]}
    if trainer.config.resume != "always" and code_digests != {identity.code_digest}:
        if not directory.summary:
            return []  # resume=always copied it from a shorter run, and was killed before it wrote a summary
        raise UserError(f"{path} was written by other code. resume=always loads it")
    has_same_config = state["lineage"] == directory.config_hash
    has_same_initialization = summaries.is_same_initialization(state.get("start"), identity.initial_sketch)
    if not (has_same_config and has_same_initialization) or state["step"] > trainer.config.train.steps:
        raise UserError(f"{path} was written by a run with other settings, data or starting weights")
    try:
        trainer.load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{path} does not fit the model or optimizer that the code now builds: {error}") from None
    return state["stretches"]


def restore_missing_export(trainer: Trainer, directory: RunDirectory, exit_stack: ExitStack) -> str:
    """Export the model of a finished run again, if that is possible. Return a message for the console."""
    total_steps = trainer.config.train.steps  # with 0 steps, the export is the initial model, and needs no checkpoint
    if not total_steps or trainer.world.run_on_rank0_and_broadcast((directory.path / records.CHECKPOINT).exists):
        trainer.world.run_on_rank0_and_broadcast(lambda: lock_directory(directory.path, exit_stack))
        if not total_steps or (resume_from_checkpoint(trainer, directory) and trainer.step == total_steps):
            evaluate_model(trainer, [directory.path / records.MODEL], include_test=False)
            source = " from the checkpoint" if total_steps else ""
            return f"{records.MODEL} was missing, and has been written again{source}."
    return f"{records.MODEL} is missing, and so is the last checkpoint. To train again, move the directory away."
