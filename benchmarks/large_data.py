"""Time the start on a large data file: python benchmarks/large_data.py [--rows 1000000] [FORMAT ...]

Each file is opened in a fresh process, up to the first shuffled prompt. Loading the tokenizer is not counted.
"""

import argparse
import csv
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

FORMATS = "jsonl", "json", "csv", "parquet"
QUESTION = "A shop has {} apples in the morning and sells {} of them by noon. " * 3 + "How many apples are left?"


def rows(count: int) -> Iterator[dict[str, str]]:
    return ({"question": QUESTION.format(*range(n, n + 6)), "answer": str(n)} for n in range(count))


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(list(rows(count))), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(rows(count))
        elif path.suffix == ".json":
            json.dump(list(rows(count)), file)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def start(path: Path, model: str) -> tuple[float, float]:
    """Seconds to the first task, and the MiB that the process's peak grew by."""
    from greenroom.config.data import DataConfig
    from greenroom.data import PromptStream, open_prompts
    from greenroom.models.loading import load_tokenizer

    tokenizer = load_tokenizer(model)
    peak, began = _peak_mib(), time.perf_counter()
    prompts = open_prompts(path, DataConfig(), tokenizer, context=None)
    prompts.describe()
    PromptStream(prompts, seed=0, shuffle=True).next()
    return time.perf_counter() - began, _peak_mib() - peak


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts KiB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS, metavar="FORMAT", help=", ".join(FORMATS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    arguments = parser.parse_args()
    if unknown := set(arguments.formats) - set(FORMATS):
        parser.error(f"unknown format {unknown.pop()}")
    print("| format | file, MiB | seconds | added peak memory, MiB |\n| --- | --- | --- | --- |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for name in arguments.formats:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"rows.{name}")
                fresh.submit(write, path, arguments.rows).result()
                seconds, memory = fresh.submit(start, path, arguments.model).result()
                print(f"| {name} | {path.stat().st_size / 2**20:.0f} | {seconds:.1f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
