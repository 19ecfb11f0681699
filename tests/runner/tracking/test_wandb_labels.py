import pytest

from runner.runs import records
from runner.runs.ancestors import find_stages
from runner.tracking.wandb_labels import build_run_labels
from tests.synthetic_branches import update_summary, write_child
from tests.synthetic_runs import CPU, write_run

PREFIX = "adamw-gpt_tiny-stdlib-lr0.01-seed0"
NAME = f"{PREFIX}-100steps-0123456789"


def build_labels(directory, sweep_group=None, sweep_label="", group=None):
    summary = records.read_summary(directory)
    config = summary["settings"] | {"wandb": {"group": group}}
    return build_run_labels(config, find_stages(directory, summary), sweep_group, sweep_label)


@pytest.fixture
def run_directory(tmp_path):
    return update_summary(write_run(tmp_path / NAME, schedule="constant"), lineage="abcdef12")


@pytest.mark.parametrize(
    ("sweep_label", "expected"),
    [
        ("", NAME),
        ("job 3", NAME),
        ("optimizer=adamw optimizer.lr=0.01 seed=0", NAME),
        ("optimizer.tau=0.5 +train.x=1 seed=0", f"tau=0.5 train.x=1 seed=0 {NAME}"),
        ("dataset.path=/data/my corpus.txt", f"dataset.path=my corpus.txt {NAME}"),
        ("optimizer.betas=[0.9, 0.99] ~train.clip", f"betas=[0.9, 0.99] ~train.clip {NAME}"),
    ],
)
def test_name_shows_the_swept_keys_that_the_directory_name_lacks(run_directory, sweep_label, expected):
    assert build_labels(run_directory, "grid", sweep_label)["name"] == expected


def test_name_shows_the_keys_that_a_sweep_agent_sampled(run_directory, tmp_path, monkeypatch):
    (tmp_path / "agent.yaml").write_text("wandb_version: 1\ntrain.clip:\n  value: 1.0\n")
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", str(tmp_path / "agent.yaml"))
    assert build_labels(run_directory)["name"] == f"train.clip=1 {NAME}"


@pytest.mark.parametrize(("link", "expected"), [(None, f"{PREFIX}-abcdef"), ({"group": "grid-1"}, "grid-1")])
def test_child_and_extension_join_the_parents_group(run_directory, tmp_path, link, expected):
    update_summary(run_directory, wandb=link)
    child = write_child(tmp_path / "child", run_directory, 40, data="07e4")
    earlier = [{"until_step": 100, "hardware": CPU, "code": "c0de"}]
    extension = write_run(tmp_path / f"{PREFIX}-200steps-9876543210", schedule="constant", steps=200, earlier=earlier)
    update_summary(extension, lineage="abcdef12")
    labels = [build_labels(directory) for directory in (run_directory, child, extension)]
    assert [each["group"] for each in labels] == [expected] * 3
    assert [each["job_type"] for each in labels] == ["train", "continue", "extend"]
    assert ["data-changed" in each["tags"] for each in labels] == [False, True, False]
    assert build_labels(child, group="mine")["group"] == "mine"


def test_environment_variables_apply(run_directory, monkeypatch):
    for name, value in {"TAGS": "paper," + "x" * 70, "RUN_GROUP": "mine", "JOB_TYPE": "ablation"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    labels = build_labels(run_directory)
    assert labels["tags"] == ["paper", "x" * 64, "adamw", "gpt_tiny", "stdlib", "constant"]
    assert (labels["group"], labels["job_type"]) == ("mine", "ablation")
