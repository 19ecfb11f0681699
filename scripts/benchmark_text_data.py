"""CPU time and peak memory of opening token shards and a chat file, and of reading batches from them.

python -m scripts.benchmark_text_data --shards 10 100 --records 5000 50000
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from runner.data.base import Data
from runner.data.text.chat import load_chat
from runner.data.text.stdlib import list_source_files
from runner.data.text.token_files import load_tokens
from scripts.benchmark_tokenise import get_peak_megabytes

BATCH_SIZE, STEP_COUNT, CONTEXT = 64, 100, 1024
VOCAB_SIZE = 50257


def write_shards(directory: Path, shard_count: int, token_count: int) -> None:
    """The training shards are hard links to the validation shard, so they take no space."""
    tokens = np.random.default_rng(0).integers(VOCAB_SIZE, size=1 << 20, dtype=np.uint16)
    with (path := directory / "val.bin").open("wb") as file:
        np.pad(np.array([20240520, 1, token_count], np.int32), (0, 253)).tofile(file)
        for start in range(0, token_count, len(tokens)):
            tokens[: token_count - start].tofile(file)
    for index in range(shard_count):
        (directory / f"train_{index:06d}.bin").hardlink_to(path)


def write_records(path: Path, record_count: int) -> None:
    """Each record has 100 characters of the built-in corpus as its prompt, and the next 300 as its completion."""
    text = "".join(source.read_text("utf-8", "replace") for source in list(list_source_files().values())[:50])
    with path.open("w", encoding="utf-8") as file:
        for index in range(record_count):
            passage = text[(start := 401 * index % (len(text) - 400)) : start + 400]
            file.write(json.dumps({"prompt": passage[:100], "completion": passage[100:]}) + "\n")


def measure_data(load_data: Callable[[], Data]) -> str:
    """Return the cells of one row of the table. A second start finds the token cache filled."""
    baseline_megabytes, times = get_peak_megabytes(), [time.process_time()]
    for _ in range(2):
        data = load_data()
        times.append(time.process_time())
    for step in range(1, STEP_COUNT + 1):
        data.train_batch(0, step, BATCH_SIZE, range(BATCH_SIZE))
    first_seconds, second_seconds, read_seconds = np.diff([*times, time.process_time()])
    return (
        f"{first_seconds:.3f} | {second_seconds:.3f} | {1000 * read_seconds / STEP_COUNT:.1f} "
        f"| {baseline_megabytes:.0f} | {get_peak_megabytes():.0f}"
    )


def print_row(label: str, load_data: Callable[[], Data]) -> None:
    # A process's peak memory never decreases, so each row is measured in a new process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(f"| {label} | {pool.submit(measure_data, load_data).result()} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shards", type=int, nargs="*", default=[10, 100])
    parser.add_argument("--shard-tokens", type=int, default=10**8)
    parser.add_argument("--records", type=int, nargs="*", default=[5000, 50000])
    parser.add_argument("--tokenizer", default="bytes", help="of the records")
    arguments = parser.parse_args()
    print("| data | first start, s | second start, s | batch, ms | memory before, MB | peak memory, MB |")
    print("|---|---|---|---|---|---|")
    for shard_count in arguments.shards:
        with tempfile.TemporaryDirectory() as directory:
            write_shards(Path(directory), shard_count, arguments.shard_tokens)
            print_row(f"{shard_count:,} shards", partial(load_tokens, directory, VOCAB_SIZE, context=CONTEXT))
    for record_count in arguments.records:
        with tempfile.TemporaryDirectory() as directory:
            write_records(path := Path(directory, "chat.jsonl"), record_count)
            load_data = partial(load_chat, str(path), arguments.tokenizer, CONTEXT, cache=directory)
            print_row(f"{record_count:,} records", load_data)


if __name__ == "__main__":
    main()
