"""Opens a data set on the Hugging Face Hub, or a local directory of the same layout. Only this imports `datasets`."""

__lazy_modules__ = ["huggingface_hub"]

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import huggingface_hub

from runner.errors import UserError
from runner.system.files import get_cache_directory
from runner.system.process import override_hub_cache

TIMEOUT_SECONDS = 10
# These keep their published splits, duplicates included, so that scores are comparable with published ones.
BENCHMARK_REPOSITORIES = ("ILSVRC/imagenet-1k", "Salesforce/wikitext")


def load_split(name: str, config: str | None, split: str, *, revision: str | None, cache: str | None) -> Any:
    """Return one split of `name`, a Hub name or a directory, as a `datasets.Dataset`.

    If `cache` is None, `datasets` uses its default cache directories.
    """
    downloads = override_hub_cache(get_cache_directory(cache) / "hub") if cache else nullcontext()
    with translate_hub_errors(name), downloads:
        cache_directory = str(get_cache_directory(cache) / "datasets") if cache else None
        builder = load_builder(name, config, revision, cache_dir=cache_directory)
        builder.download_and_prepare()
        return builder.as_dataset(split)


def load_builder(name: str, config: str | None, revision: str | None, **options: Any) -> Any:
    """Return the `datasets.DatasetBuilder` of `name`, a Hub name or a directory."""
    import datasets  # not at the top: Python 3.12 ignores __lazy_modules__, and other data sets do not need it

    directory = Path(name).expanduser()
    if directory.is_dir():
        # The path is resolved, because `datasets` interprets a bare "text" or "json" as the name of a reader.
        return datasets.load_dataset_builder(str(directory.resolve()), config, **options)
    if directory.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise UserError(f"There is no directory {name}. Set dataset.path to a directory with the Hub's layout.")
    if not huggingface_hub.is_offline_mode():
        # Check the connection with one request, because `datasets` retries for a long time before it fails.
        huggingface_hub.dataset_info(name, revision=revision, timeout=TIMEOUT_SECONDS, expand=["sha"])
    return datasets.load_dataset_builder(name, config, revision=revision, **options)


@contextmanager
def translate_hub_errors(name: str, config: str | None = None) -> Iterator[None]:
    """Raise `UserError` for any failure to download or read the data set `name`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the HTTP client, fsspec, Arrow and datasets have no narrower common base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if Path(name).expanduser().is_dir():
            raise UserError(f"Cannot read the data set in {name}: {cause}") from error
        raise UserError(
            f"Cannot download the data set {name}: {cause}\n"
            f"Download it on a machine that can reach the Hub ({_format_download_command(name, config)}) "
            "and set dataset.path=DIR. To use an earlier download, set HF_HUB_OFFLINE=1."
        ) from error


def _format_download_command(name: str, config: str | None) -> str:
    """For the presets, whose layout is known, download only `config`. All of FineWeb is tens of terabytes."""
    filters = []
    if config and config != "default" and name in ("HuggingFaceFW/fineweb", "Salesforce/wikitext"):
        directory = f"data/{config}" if "CC-MAIN" in config else config.replace("sample-", "sample/")
        filters = ["--include", "README.md", "--include", f"{directory}/*"]
    return shlex.join(["hf", "download", name, "--repo-type", "dataset", *filters, "--local-dir", "DIR"])
