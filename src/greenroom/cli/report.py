"""`greenroom report`."""

from pathlib import Path
from typing import Annotated

import typer

from greenroom.text import printable


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN [RUN ...]", help="Run folders, finished or live.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The page. By default report.html: in the run, or here for several runs."),
    ] = None,
) -> None:
    """Write one self-contained HTML page about runs."""
    from greenroom.report import write_report

    out = out or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    write_report(runs, out)
    print(printable(str(out)))
