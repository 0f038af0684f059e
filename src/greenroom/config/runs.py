"""The `checkpoint` and `log` blocks."""

from greenroom.config.section import PositiveCount, Section


class CheckpointConfig(Section):
    every: PositiveCount | None = 50
    """Steps between checkpoints. The last step is always saved."""
    keep: PositiveCount = 2
    """How many of the newest checkpoints stay on disk."""


class LogConfig(Section):
    trackers: list[str] = []
    """Reserved: must be empty."""
    tokens: bool = False
    """Whether `episodes.jsonl` has ids, log-probs, values and advantages for every token."""
