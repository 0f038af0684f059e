"""Time `greenroom report` on a made-up run of 10,000 steps, and weigh the page.

python benchmarks/report.py
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "report"))

from made_up import write_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--tokens", type=int, default=1000, help="in each response")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = write_run(Path(folder, "run"), arguments.steps, arguments.tokens)
        logs = sum(path.stat().st_size for path in run.iterdir())
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "greenroom", "report", run], check=True, stdout=subprocess.DEVNULL)
        seconds, size = time.perf_counter() - started, (run / "report.html").stat().st_size
    print(f"{arguments.steps:,} steps, {logs / 1e6:,.0f} MB of logs: a page of {size / 1e6:.1f} MB in {seconds:.1f} s")


if __name__ == "__main__":
    main()
