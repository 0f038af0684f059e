"""The command line. Commands import torch only once their config has been read, so a typo is reported at once."""

from greenroom.cli.app import main

__all__ = ["main"]
