"""Prompts: reading them, finding their columns, and handing them out in a resumable order. Imports no torch."""

from greenroom.data.prompts import Prompts, open_prompts
from greenroom.data.stream import PromptStream

__all__ = ["PromptStream", "Prompts", "open_prompts"]
