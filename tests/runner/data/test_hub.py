"""The error messages for a failed download from the Hub."""

import pytest

from runner.data.hub import load_split, translate_hub_errors
from runner.errors import UserError


def test_a_failed_download_reports_where_to_put_the_files(monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.dataset_info", raise_connection_error)
    with pytest.raises(UserError, match=r"(?s)someone/corpus: no route.*dataset\.path=DIR"):
        load_split("someone/corpus", None, "train", revision=None, cache=None)


def test_the_suggested_download_command_selects_one_configuration():
    with pytest.raises(UserError) as caught, translate_hub_errors("HuggingFaceFW/fineweb", "sample-100BT"):
        raise ConnectionError("no route")
    assert "--include README.md --include 'sample/100BT/*'" in str(caught.value)
