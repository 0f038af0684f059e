"""`greenroom train`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import typer

from greenroom.cli.arguments import ConfigArguments, config_from


def train(arguments: ConfigArguments = None) -> None:
    """Train. The same command again resumes."""
    config = config_from(arguments)
    from greenroom import trainer
    from greenroom.runs.display import before_and_after
    from greenroom.runs.logs import Log

    episodes = Log(Path(config.output_dir).absolute() / "episodes.jsonl")
    try:
        with redirect_stdout(sys.stderr):  # A reward may print.
            trainer.train(config)
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    for line in before_and_after(episodes):
        print(line)
