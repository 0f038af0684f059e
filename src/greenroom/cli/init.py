"""`greenroom init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from greenroom.errors import InputError
from greenroom.text import printable

EXAMPLES = Path(__file__).parent.parent / "examples"


def init(
    example: Annotated[str, typer.Argument(metavar="EXAMPLE", help="The name of a shipped example.")] = "",
    folder: Annotated[
        Path | None, typer.Argument(metavar="DIR", help="Where to put it; by default, a folder of its name.")
    ] = None,
) -> None:
    """Copy a shipped example, ready to edit and run."""
    names = sorted(config.parent.name for config in EXAMPLES.glob("*/config.yaml"))
    if example not in names:
        cause = f'there is no example "{example}"' if example else "name an example"
        raise InputError(f"{cause}; the examples are {', '.join(names)}")
    folder = folder or Path(example)
    try:
        kept = _copy(EXAMPLES / example, folder)
    except OSError as error:
        raise InputError(f"can't write {error.filename} ({error.strerror}): choose another folder") from None
    for path in kept:
        typer.echo(printable(f"Kept {path}, which differs from the example's."), err=True)
    typer.echo(printable(f"The {example} example is in {folder}. Train it with:"), err=True)
    print(printable(f"greenroom train {shlex.quote(str(folder / 'config.yaml'))}"))


def _copy(source: Path, folder: Path) -> list[Path]:
    """Writes the files that are missing, and returns those that are there but differ."""
    kept = []
    for file in sorted(source.rglob("*")):
        if file.is_dir() or "__pycache__" in file.relative_to(source).parts:
            continue
        target, content = folder / file.relative_to(source), file.read_bytes()
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        elif target.read_bytes() != content:
            kept.append(target)
    return kept
