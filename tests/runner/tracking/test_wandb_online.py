"""The real client, online, against a mock server on the loopback address."""

import json
import threading
import time

import pytest
import wandb

from runner.runs import records
from runner.tracking import wandb_logger
from tests.conftest import IMAGE_RUN
from tests.runner.tracking.wandb_server import WandbServer
from tests.runner.train.helpers import interrupt_at_step
from tests.synthetic_runs import write_run

pytestmark = pytest.mark.slow

ONLINE = [*IMAGE_RUN, "wandb.mode=online", "curves=false"]


@pytest.fixture
def server(monkeypatch):
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", server.url)  # the default is not loopback
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
        monkeypatch.setenv("WANDB_X_DISABLE_META", "true")
        wandb.teardown()  # the client reads the environment once
        try:
            settings = wandb.setup().settings
            assert settings.base_url == settings.x_stats_coreweave_metadata_base_url == server.url
            yield server
        finally:
            wandb.teardown()
            server.shutdown()


@pytest.mark.parametrize("status", [401, 404])
def test_rows_that_the_server_rejected_are_sent_by_the_next_launch(runner, server, status):
    interrupt_at_step(runner, 7, *ONLINE)
    server.upload_status = status
    outcome = runner(*ONLINE)
    assert outcome.run.summary["wandb"]["behind"] is True
    assert str(status) in outcome.out and "Repeat the command to send" in outcome.out
    server.upload_status = 200
    run = runner(*ONLINE).run
    (stored,) = server.runs.values()
    assert [
        row for row in stored.rows if row["step"] != 7
    ] == run.read_records()  # only the stopped launch logged step 7
    assert run.summary["wandb"]["behind"] is False


def test_a_deleted_run_is_uploaded_in_full_under_a_new_id(runner, server):
    server.delete_run(interrupt_at_step(runner, 7, *ONLINE).run.summary["wandb"]["id"])
    run = runner(*ONLINE).run
    ((run_id, stored),) = server.runs.items()
    assert stored.rows == run.read_records()
    assert run.summary["wandb"].items() >= {"id": run_id, "mode": "online", "behind": False}.items()


def test_a_run_that_is_deleted_during_training_is_uploaded_again_before_it_ends(tmp_path, server, monkeypatch):
    monkeypatch.setattr(wandb_logger, "INITIAL_RETRY_SECONDS", 0)
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "0.05")
    wandb.teardown()
    directory = write_run(tmp_path / "run", status="running", stop=0)
    logger, rows = wandb_logger.WandbLogger(directory, print), []
    wandb_config = {"mode": "online", "project": "project", "entity": None, "group": None}
    logger.open_run({"wandb": wandb_config, "curves": False}, records.read_summary(directory) | {"lineage": "abcdef"})
    server.delete_run(logger.link["id"])
    deadline = time.monotonic() + 60
    while not server.runs:
        assert time.monotonic() < deadline
        rows.append({"step": len(rows), "train/loss": 1.5})
        records.append_rows(directory / records.METRICS, rows[-1:])
        logger.log_row(rows[-1])
        time.sleep(0.05)
    logger.finish_run("finished", rows[-1])
    assert server.runs[logger.link["id"]].rows == rows and logger.link["behind"] is False


def test_late_upload_has_the_series_by_layer(runner, server):
    server.upload_status = 401
    arguments = [*ONLINE, "diagnostics.every=3"]
    assert runner(*arguments).run.summary["wandb"]["behind"] is True
    server.upload_status = 200
    run = runner(*arguments).run
    (stored,) = server.runs.values()
    key, rows = "layer_update_rms/head", map(json.loads, stored.history)
    expected = [
        (row["step"], row["update_rms"]) for row in run.read_records("layers.jsonl") if row["name"] == "head.weight"
    ]
    assert [(row["step"], row[key]) for row in rows if key in row] == expected != []
