"""Text from local directories with the Hub's layout."""

import json

import pytest
from omegaconf import OmegaConf

from runner.data.text.sources import load_hub_text
from runner.errors import UserError
from tests.conftest import ROOT
from tests.runner.data.text_helpers import (
    JSONL,
    write_file,
    write_parquet,
)


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hub")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def load_hub_preset(name, /, **overrides):
    values = OmegaConf.to_container(OmegaConf.load(ROOT / f"conf/dataset/{name}.yaml").dataset, resolve=True)
    del values["_target_"]
    return load_hub_text(**values | overrides)


def write_card(directory, config, **splits):
    files = [{"split": split, "path": pattern} for split, pattern in splits.items()]
    write_file(
        directory / "README.md", f"---\nconfigs: {json.dumps([{'config_name': config, 'data_files': files}])}\n---\n"
    )


@pytest.mark.usefixtures("hub_cache")
def test_wikitext_keeps_its_published_splits(tmp_path):
    directory, config, splits = tmp_path / "wikitext", "wikitext-103-raw-v1", ("train", "validation", "test")
    write_card(directory, config, **{split: f"{config}/{split}-*" for split in splits})
    for split in splits:
        write_parquet(
            directory / config / f"{split}-00000-of-00001.parquet", ["", f" = {split} = \n", "", " Text . \n"]
        )
    options = {"path": str(directory), "tokenizer": "bytes", "context": 4}
    data = load_hub_preset("wikitext103", **options)
    for role, split in zip(("train", "val", "test"), splits, strict=True):
        assert data.tokens[role].tobytes().decode() == f" = {split} = \n Text . \n"
    assert data.held_out_size("test") == 4 and data.copies_left_out == 0  # " Text . " stays in all three
    for overrides, message in [
        ({"column": "body"}, "no column 'body'"),
        ({"val_split": "dev"}, "Cannot read .*dev"),
        ({"val_split": "train"}, "different splits"),
        ({"path": str(tmp_path / "none")}, "no directory"),
    ]:
        with pytest.raises(UserError, match=message):
            load_hub_preset("wikitext103", **options | overrides)


@pytest.mark.usefixtures("hub_cache")
def test_fineweb_is_streamed_up_to_max_tokens(tmp_path, tokenizer):
    directory = tmp_path / "fineweb"
    write_card(directory, "sample-100BT", train="sample/100BT/*")
    write_parquet(directory / "sample/100BT/000_00000.parquet", ["the" + " cat" * count for count in range(99)])
    data = load_hub_preset("fineweb", path=str(directory), tokenizer=tokenizer, context=4, max_tokens=2000)
    assert len(data.tokens["train"]) + len(data.tokens["val"]) == 2000
    assert data.tokens["train"][:5].tolist() == [1, 8, 1, 3, 8]


@pytest.mark.usefixtures("hub_cache")
@pytest.mark.parametrize("declared", [False, True])
def test_a_hub_csv_is_read_verbatim_and_without_duplicates_of_its_validation_split(tmp_path, declared):
    features = [{"name": "id", "dtype": "int64"}, {"name": "text", "dtype": "string"}]
    card = f"---\ndataset_info: {json.dumps({'features': features})}\n---\n" if declared else ""
    write_file(tmp_path / "set" / "README.md", card)
    write_file(tmp_path / "set" / "train.csv", "id,text\n1,null\n,None\n3,shared row\n4,NA\n")
    write_file(tmp_path / "set" / "validation.csv", "id,text\n1,shared row\n")
    write_file(tmp_path / "set" / "test.csv", "id,text\n1,007\n2,1.50\n")
    splits = {"val_split": "validation", "test_split": "test"}
    data = load_hub_preset("hub_text", name="someone/set", path=str(tmp_path / "set"), context=4, **splits)
    assert (data.tokens["train"].tobytes(), data.copies_left_out) == (b"null\nNone\nNA\n", 1)
    assert data.tokens["test"].tobytes() == b"007\n1.50\n"


@pytest.mark.usefixtures("hub_cache")
def test_a_run_inside_a_hub_copy_is_never_read_as_data(tmp_path):
    for name in ("data.jsonl", "runs/a-seed0-5steps-0123456789/metrics.jsonl"):
        write_file(tmp_path / "set" / name, JSONL)
    with pytest.raises(UserError, match=r"metrics\.jsonl would be read as data"):
        load_hub_preset("hub_text", name="someone/set", path=str(tmp_path / "set"), context=4)
