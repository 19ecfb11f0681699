"""Runs the real client offline, and reads the files that it would upload."""

import os
import socketserver
import threading
from statistics import geometric_mean
from unittest.mock import Mock

import pytest
import wandb
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

from runner.tracking import wandb_logger
from tests.conftest import IMAGE_RUN, OPTIMIZER_OVERRIDES, ROOT, SHORT_RUN, TEXT_RUN
from tests.runner.data.image_helpers import write_fashion_mnist
from tests.runner.tracking.offline_runs import read_offline_run, read_tables, select_metric_rows
from tests.runner.train.helpers import interrupt_at_step

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    """A mock of W&B's server on the loopback address, which records the first line of each request."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            mock.requests.append(self.rfile.readline())
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as mock:
        host = f"127.0.0.1:{mock.server_address[1]}"
        mock.requests, mock.url = [], f"http://{host}"
        mock.netrc = f"machine {host}\n  login user\n  password {'a' * 40}\n"
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


@pytest.mark.parametrize(("mode", "has_login"), [("auto", False), ("offline", True), ("disabled", True)])
def test_offline_or_disabled_run_sends_no_request_and_leaves_stderr_empty(runner, monkeypatch, server, mode, has_login):
    for name in ("WANDB_MODE", "WANDB_ERROR_REPORTING"):  # as in a user's environment
        monkeypatch.delenv(name, raising=False)
    (runner.directory / "netrc").write_text(server.netrc if has_login else "")
    environment = {"NETRC": str(runner.directory / "netrc"), "WANDB_BASE_URL": server.url}
    arguments = [*TEXT_RUN, *OPTIMIZER_OVERRIDES["foam"], f"wandb.mode={mode}", "curves=false"]
    outcome = runner.run_subprocess(*arguments, env=environment)
    assert (server.requests, outcome.err) == ([], "")
    assert ("offline; to upload" in outcome.out) == (mode != "disabled")


def test_run_without_a_login_is_offline_and_complete_after_a_kill(runner, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    arguments = [*IMAGE_RUN, *OPTIMIZER_OVERRIDES["foam"], "train.checkpoint_every=5"]
    runner.run_forked(*arguments, env={"TRIP": "SIGKILL 9"}, status=-9)
    run = runner.run_forked(*arguments).run
    records, rows, files = read_offline_run(run.directory)
    assert rows == run.read_records() and {"foam/damping_left", "foam/refresh_rate", "val/loss"} <= rows[-1].keys()
    assert records["run"][0]["config"]["update"]["optimizer"]["check_every"] == 2
    assert any(metric.get("step_metric") == "step" for metric in records["metric"])

    assert read_tables(files)["factors"] == run.read_records("factors.jsonl")
    assert {path.name for path in files.rglob("*.*") if ".table." not in path.name} <= {"requirements.txt"}


def test_sweep_is_one_group_with_a_run_for_each_job(runner, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    runner("-m", *TEXT_RUN, "curves=false", "seed=0,1")
    outcome = runner("-m", *TEXT_RUN, "curves=false", "seed=0,1,2")
    assert outcome.out.count("already finished") == 2 and wandb.run is None
    offline_runs = [read_offline_run(run.directory) for run in outcome.runs]
    assert len({records["run"][0]["run_group"] for records, _, _ in offline_runs}) == 1
    assert len({records["run"][0]["run_id"] for records, _, _ in offline_runs}) == 3
    assert [rows for _, rows, _ in offline_runs] == [run.read_records() for run in outcome.runs]
    assert offline_runs[0][0]["run"][0]["config"]["update"]["optimizer"]["warmup_steps"] == 3  # resolved


def test_long_factor_trace_is_sent_as_a_bounded_layer_table(runner, monkeypatch):
    monkeypatch.setattr(wandb_logger, "MAX_TABLE_ROWS", 50)
    run = runner(*TEXT_RUN, *OPTIMIZER_OVERRIDES["foam"], "wandb.mode=offline", "curves=false").run
    ((name, rows),), trace = read_tables(read_offline_run(run.directory)[2]).items(), run.read_records("factors.jsonl")
    assert name == "layers" and len(rows) <= 50 < len(trace)
    assert {row["step"] for row in rows} > {trace[0]["step"], trace[-1]["step"]}
    for row in rows:
        layer_factors = [factor for factor in trace if (factor["step"], factor["name"]) == (row["step"], row["layer"])]
        assert row["refreshes"] == sum(factor["refreshes"] for factor in layer_factors)
        assert row["damping"] == pytest.approx(geometric_mean(factor["damping"] for factor in layer_factors), abs=0)


@pytest.mark.parametrize(("owner", "name"), [(wandb, "init"), (wandb.Run, "log")])
def test_training_continues_when_wandb_fails(runner, monkeypatch, owner, name):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(owner, name, raise_connection_error)
    outcome = runner(*TEXT_RUN, "wandb.mode=offline")
    assert outcome.out.count("W&B failed") == 1 and "no route" in outcome.out
    assert outcome.run.summary["status"] == "finished" and wandb.run is None


def test_netrc_login_selects_online_mode_and_a_failure_falls_back_to_offline(runner, monkeypatch, server):
    """`wandb.init` is replaced when it is asked to go online, so nothing is sent anywhere."""
    (runner.directory / "netrc").write_text(server.netrc)
    (runner.directory / "failing.py").write_text(
        "import wandb\n"
        "from runner.models.gpt import GPT\n"
        "real = wandb.init\n"
        "def init(**options):\n"
        "    if options['mode'] == 'online':\n"
        "        raise ConnectionError('asked to go online')\n"
        "    return real(**options)\n"
        "wandb.init = init\n"
    )
    monkeypatch.delenv("WANDB_MODE")
    login = {"NETRC": str(runner.directory / "netrc"), "WANDB_BASE_URL": server.url}
    outcome = runner.run_forked(*TEXT_RUN, "model._target_=failing.GPT", env=login)
    assert "kept offline (ConnectionError: asked to go online)" in outcome.out
    assert read_offline_run(outcome.run.directory)[1] == outcome.run.read_records()


@pytest.mark.parametrize("failure_count", [0, 1, 2], ids=["no outage", "back before the end", "back after the end"])
def test_the_server_ends_with_one_run_that_has_every_row_once(runner, monkeypatch, failure_count):
    """The service is a mock. The first launch's last rows never reached it."""
    server, pending_errors = {}, []

    def init_mock_run(id, mode, **options):
        assert mode == "online"
        if pending_errors:
            raise pending_errors.pop()
        rows = server.setdefault(id, [])
        return Mock(
            id=id, log=rows.append, summary=dict(rows[-1]) if rows else {}, settings=Mock(log_internal=os.devnull)
        )

    monkeypatch.setattr(wandb, "init", init_mock_run)
    monkeypatch.setattr(wandb, "login", lambda **options: True)
    interrupt_at_step(runner, 7, *IMAGE_RUN, "wandb.mode=online", "curves=false")
    (rows,) = server.values()
    del rows[1:]
    pending_errors += [ConnectionError("429 Too Many Requests")] * failure_count
    assert ("Repeat the command to send" in runner(*IMAGE_RUN, "wandb.mode=online", "curves=false").out) == (
        failure_count == 2
    )
    run = runner(*IMAGE_RUN, "wandb.mode=online", "curves=false").run
    assert (
        list(map(select_metric_rows, server.values())) == [run.read_records()]
        and run.summary["wandb"]["behind"] is False
    )


def test_worker_augments_images_while_a_wandb_run_is_open(runner):
    """In a new process, where torchvision is first imported after W&B has set its import hooks."""
    data = [
        "dataset=fashion_mnist",
        f"dataset.path={write_fashion_mnist(runner.directory / 'fashion')}",
        "dataset.val_size=6",
    ]
    run = runner.run_forked(*data, "dataset.flip=true", "dataset.workers=1", "wandb.mode=offline", *SHORT_RUN).run
    assert read_offline_run(run.directory)[1][-1]["step"] == 12


def test_finished_run_reports_its_result_to_a_sweep_agent(runner, monkeypatch):
    """The command and the environment are made as in wandb's agent, from the sweep file that we ship."""
    sweep = yaml.safe_load((ROOT / "scripts" / "wandb_sweep.yaml").read_text())
    sampled_values = {key: {"value": spec.get("min") or spec["values"][0]} for key, spec in sweep["parameters"].items()}
    sampled_values["train.clip"] = {"value": None}
    macros = create_sweep_command_args({"args": sampled_values})
    *program, fixed_argument, macro = sweep["command"]
    assert program == ["${env}", "${interpreter}", "-m", "${program}"] and sweep["program"] == "runner"
    arguments = [*TEXT_RUN, fixed_argument, *macros[macro[2:-1]]]
    run = runner(*arguments).run
    assert run.summary["settings"]["train"]["clip"] is None
    save_config_file_from_dict("agent/config.yaml", sampled_values)
    agent = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "given123", "WANDB_SWEEP_PARAM_PATH": "agent/config.yaml"}
    assert "already finished" in runner.run_forked(*arguments, env=agent | {"WANDB_MODE": "offline"}).out
    records, rows, _ = read_offline_run(run.directory)
    assert records["run"][0]["run_id"] == "given123" and rows[-1][sweep["metric"]["name"]] == run.summary["val/loss"]

    assert "${args_no_hyphens}" in runner(*macros["args"], status=1).err
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    assert "every job of this sweep into one run" in runner("-m", *TEXT_RUN, "seed=1,2", status=None).status
