"""What a command does besides, when it is one of several ranks."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from greenroom import world
from greenroom.errors import InputError, RunError
from greenroom.runs.notices import say_error

Ranks = Annotated[int | None, typer.Option("--nproc", min=1, max=4096, metavar="N", help="The number of ranks.")]


@contextmanager
def as_a_rank() -> Iterator[None]:
    """An error is told once, however many ranks meet it. One that fails exits without waiting for the others."""
    if launcher := os.environ.pop(world.LAUNCHER_PID, None):
        threading.Thread(target=_die_with, args=[int(launcher)], daemon=True).start()
    try:
        yield
    except (InputError, RunError) as error:
        if launcher and isinstance(error, world.RankGone):
            raise typer.Exit(world.LEFT_ALONE) from None
        if world.launched_ranks() > 1:  # launchers end all ranks once one exits, and that may be a silent one
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if world.first_to_say(str(error)):
            say_error(error)
        failed = world.EXPLAINED if launcher else 1
        raise typer.Exit(2 if isinstance(error, InputError) else failed) from None
    except SystemExit:  # a stop that all have agreed on
        world.leave()
        raise
    world.leave()


def _die_with(launcher: int) -> None:
    """SIGKILL can't be passed on, and ranks that outlived it would keep the run's folder locked."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)
