"""Speed and peak memory of filling the token cache from one large file, which repeats the built-in corpus.

python -m scripts.benchmark_tokenise --megabytes 20 200 --tokenizer bytes openai-community/gpt2
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, product
from pathlib import Path

from runner.data.text.encoders import load_encoder
from runner.data.text.sources import load_text
from runner.data.text.stdlib import list_source_files

MEGABYTE = 10**6


def write_corpus(path: Path, size: int) -> None:
    with path.open("wb") as file:
        for source in cycle(list_source_files().values()):
            file.write(source.read_text(encoding="utf-8", errors="replace").encode())
            if file.tell() >= size:
                return


def get_peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / MEGABYTE


def measure_tokenization(megabytes: float, tokenizer: str) -> str:
    """Return one row of the table. The time covers all the work from the text file to the training data."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "corpus.txt")
        write_corpus(path, int(megabytes * MEGABYTE))
        load_encoder(tokenizer)  # keeps any download out of the timing
        baseline_megabytes, start = get_peak_megabytes(), time.perf_counter()
        data = load_text(str(path), tokenizer=tokenizer, cache=directory)
        seconds = time.perf_counter() - start
        file_megabytes, token_count = path.stat().st_size / MEGABYTE, sum(map(len, data.tokens.values()))
    return (
        f"| {tokenizer} | {file_megabytes:.0f} | {token_count:,} | {seconds:.2f} | {file_megabytes / seconds:.1f} "
        f"| {baseline_megabytes:.0f} | {get_peak_megabytes():.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[20, 200])
    parser.add_argument("--tokenizer", nargs="+", default=["bytes", "openai-community/gpt2"])
    arguments = parser.parse_args()
    print("| tokenizer | text, MB | tokens | seconds | MB/s | memory before, MB | peak memory, MB |")
    print("|---|---|---|---|---|---|---|")
    for tokenizer, megabytes in product(arguments.tokenizer, arguments.megabytes):
        # A process's peak memory never decreases, so each row is measured in a new process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure_tokenization, megabytes, tokenizer).result(), flush=True)


if __name__ == "__main__":
    main()
