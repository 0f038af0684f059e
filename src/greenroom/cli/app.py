"""The list of commands, and how their errors reach the user."""

import io
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from greenroom.cli.convert import convert
from greenroom.cli.eval import evaluate
from greenroom.cli.export import export
from greenroom.cli.init import init
from greenroom.cli.plan import plan
from greenroom.cli.report import report
from greenroom.cli.train import train
from greenroom.errors import InputError, RunError
from greenroom.runs.notices import notices_shown, say_error

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_TAKES_SETTINGS = {"ignore_unknown_options": True}  # so that `config_from` can explain a setting typed as an option
app.command(context_settings=_TAKES_SETTINGS)(train)
app.command(context_settings=_TAKES_SETTINGS)(plan)
app.command("eval", context_settings=_TAKES_SETTINGS)(evaluate)
app.command()(export)
app.command()(report)
app.command()(convert)
app.command()(init)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"greenroom {metadata.version('greenroom')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _greenroom(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """PPO and Truncated PPO for Hugging Face language models."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command, and exits: 2 for bad input, 1 for a run that failed, else 0."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal's encoding may lack a response's letters.
    try:
        with notices_shown():
            app(args=arguments, prog_name="greenroom")
    except (InputError, RunError) as error:
        say_error(error)
        sys.exit(2 if isinstance(error, InputError) else 1)
