"""An interrupted pass over a Hub data set resumes from its saved progress."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runner.data.text import hold_out, hub, token_writer, tokenise
from runner.data.text.sources import load_hub_text
from runner.errors import UserError

CARD = """---
configs:
- {config_name: default, data_files: [{split: train, path: data/*/*}]}
- {config_name: sample-1BT, data_files: [{split: train, path: sample/1BT/t*}, {split: dev, path: sample/1BT/dev*}]}
---
"""


@pytest.fixture
def hub_copy(tmp_path):
    """FineWeb's layout, with the files of one sample only. It has duplicates within and across the splits."""
    (directory := tmp_path / "copy" / "sample" / "1BT").mkdir(parents=True)
    (tmp_path / "copy" / "README.md").write_text(CARD)
    random = np.random.default_rng(0)
    for name, count in {"t0": 700, "t1": 700, "t2": 700, "dev": 30}.items():
        texts = [f"document {value} " * (1 + value % 7) for value in random.integers(900, size=count)]
        pq.write_table(pa.table({"text": texts}), directory / f"{name}.parquet", row_group_size=128)
    return tmp_path / "copy"


@pytest.mark.slow
@pytest.mark.parametrize("val_split", [None, "dev"])
def test_an_interrupted_pass_resumes_from_its_last_batch_with_the_same_tokens(
    hub_copy, tmp_path, monkeypatch, val_split
):
    def load_data(cache):
        options = {"val_split": val_split, "context": 8, "val_tokens": 500, "max_tokens": 100_000}
        return load_hub_text("some/web", "sample-1BT", path=str(hub_copy), cache=str(tmp_path / cache), **options)

    def extract_text_or_fail(record, column, name):
        texts_read.append(record[column])
        if len(texts_read) in failure_counts:
            raise ConnectionError("the Hub is down")
        return record[column]

    monkeypatch.setattr(hold_out, "MAX_SMALL_CORPUS_TOKENS", 2000)
    monkeypatch.setattr(tokenise, "MAX_BATCH_CHUNKS", 50)
    monkeypatch.setattr(token_writer, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(hub, "extract_text", extract_text_or_fail)
    texts_read, failure_counts = [], ()
    uninterrupted, required_count = load_data("uninterrupted"), len(texts_read)
    texts_read, failure_counts = [], (910, 1720)
    for _ in failure_counts:
        with pytest.raises(UserError, match="the Hub is down"):
            load_data("interrupted")
    resumed = load_data("interrupted")
    assert (resumed.fingerprint, resumed.copies_left_out) == (uninterrupted.fingerprint, uninterrupted.copies_left_out)
    assert len(texts_read) <= required_count + 2 * (
        50 + 30 + 10
    )  # a batch, the held-out split, and the batch's duplicates
