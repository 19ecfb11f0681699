"""YAML files as editors save them."""

import pytest

from runner.errors import UserError
from runner.launch.compose import compose_config

EXPERIMENT = "# @package _global_\r\n# Expérience\r\nseed: 7\r\nwandb:\r\n  project: été\r\n"


def write_experiment(directory, encoding):
    (directory / "experiment").mkdir()
    (path := directory / "experiment" / "custom.yaml").write_bytes(EXPERIMENT.encode(encoding))
    return path


def test_the_package_header_is_read_after_a_byte_order_mark(tmp_path):
    write_experiment(tmp_path, "utf-8-sig")
    config = compose_config(["experiment=custom"], tmp_path)
    assert (config.seed, config.wandb.project) == (7, "été")


def test_an_edited_file_is_read_again(tmp_path):
    path = write_experiment(tmp_path, "utf-8")
    assert compose_config(["experiment=custom", "seed=1"], tmp_path).seed == 1
    assert compose_config(["experiment=custom"], tmp_path).seed == 7
    path.write_bytes(EXPERIMENT.replace("7", "8").encode())
    assert compose_config(["experiment=custom"], tmp_path).seed == 8


@pytest.mark.parametrize(("encoding", "line_number"), [("cp1252", 2), ("utf-16", 1)])
def test_another_encoding_is_an_error_that_names_the_file(runner, encoding, line_number):
    path = write_experiment(runner.directory, encoding)
    expected = f"{path} is not UTF-8 (line {line_number}). Save it with the UTF-8 encoding"
    assert runner("--config-dir", runner.directory, "experiment=custom", status=1).err == f"error: {expected}\n"
    with pytest.raises(UserError, match="is not UTF-8"):
        compose_config(["experiment=custom"], runner.directory)
