"""Imported by the process that runs are forked from. A trial can be shorter than the work that is done here."""

from runner.launch.compose import compose_config
from runner.system.process import import_and_freeze_gc

# Hydra finds its plug-ins, and its parser learns each kind of override the first time that it meets one.
compose_config(
    ["optimizer=adamw", "optimizer.betas.0=0.9", "seed=0", "curves=false", "train.eval_every=${train.steps}"]
)
import_and_freeze_gc("torch._dynamo", "runner.train.job", "runner.report.curves", "runner.tuning.launcher")
