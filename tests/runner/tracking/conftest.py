import pytest


@pytest.fixture(autouse=True)
def no_system_monitor(monkeypatch):
    """W&B's system monitor can query a cloud's metadata service."""
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
