"""Train a tiny model for 2,000 steps, and check that memory and time per step stay flat.

    python benchmarks/soak.py

Times are the process's CPU time, logs and checkpoints included, so other work on the machine hardly counts.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import psutil
from runs.toy import toy_trainer
from tiny import save_tiny

BLOCKS = 10
MOST_GROWTH_MIB, MOST_SLOWDOWN = 16, 1.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    block = max(parser.parse_args().steps // BLOCKS, 1)
    logging.disable(logging.WARNING)
    process, memory, times = psutil.Process(), [], []

    print("steps | ms a step | tokens a step | resident MiB | open files")
    with tempfile.TemporaryDirectory() as scratch:
        # A low learning rate keeps the responses' lengths, and so the work of a step, steady.
        settings = f"steps={block * BLOCKS + 1}", "checkpoint.every=50", "actor.lr=1e-6"
        with toy_trainer(save_tiny(Path(scratch, "model")), Path(scratch, "run"), *settings) as trainer:
            for _ in range(BLOCKS):
                start = time.process_time()
                tokens = statistics.mean(trainer.step()["tokens/sampled"] for _ in range(block))
                times.append((time.process_time() - start) / block * 1000)
                memory.append(process.memory_info().rss / 2**20)
                figures = f"{times[-1]:9.1f} | {tokens:13.1f} | {memory[-1]:12.1f} | {process.num_fds():10}"
                print(f"{trainer.steps_done:5} | {figures}", flush=True)

    growth, slowdown = memory[-1] - memory[0], statistics.median(times[-3:]) / statistics.median(times[:3])
    print(f"After the first {block} steps, memory grew by {growth:.1f} MiB.")
    print(f"Late steps took {slowdown:.2f} times as long as early ones.")
    sys.exit(growth > MOST_GROWTH_MIB or slowdown > MOST_SLOWDOWN)


if __name__ == "__main__":
    main()
