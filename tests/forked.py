"""Runs commands in subprocesses, forked from a server that has already made the slow imports."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

from runner.tuning.launcher import PRELOADED_MODULES

TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(PRELOADED_MODULES)


def run_module(module, *arguments, env=None):
    """Run `python -m module`, and return its exit status, stdout and stderr."""
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        options = module, [*map(str, arguments)], os.environ | (env or {}), [out.name, err.name]
        process = FORK_CONTEXT.Process(target=_run_as_main, args=options)
        process.start()
        process.join(300)
        process.kill()
        return process.exitcode, out.read(), err.read()


def run_torchrun(ranks, script, *arguments, env=None):
    """Run `script` under torchrun, which also forks its ranks."""
    options = [f"--nproc-per-node={ranks}", "--start-method=fork", "--run-path"]
    return run_module(*TORCHRUN, *options, script, *arguments, env=env)


def _run_as_main(module, arguments, environment, log_paths):
    os.environ.clear()
    os.environ.update(environment)
    for stream, log_path in zip((sys.stdout, sys.stderr), log_paths, strict=True):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), stream.fileno())
    os.fsync = lambda descriptor: None  # slow, and only a power loss would show its effect
    sys.argv, sys.path = [module, *arguments], [str(Path.cwd()), *sys.path]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
