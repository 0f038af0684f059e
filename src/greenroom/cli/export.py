"""`greenroom export`."""

from pathlib import Path
from typing import Annotated

import typer

from greenroom.runs.export import export_checkpoint
from greenroom.text import printable


def export(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT", help="A run folder, or a checkpoint in one.")],
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="Where to write actor/ and critic/.")],
    best: Annotated[bool, typer.Option("--best", help="Take the run's best checkpoint, not its newest.")] = False,
    merge: Annotated[bool, typer.Option("--merge", help="Write a LoRA role as a whole model, not an adapter.")] = False,
) -> None:
    """Write a checkpoint's models as Hugging Face folders."""
    for folder in export_checkpoint(source, destination, best, merge):
        print(printable(str(folder)))
