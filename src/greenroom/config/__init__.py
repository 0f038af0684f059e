"""The config: its schema, and how it is read. Nothing here imports torch, so a typo is reported at once."""

from greenroom.config.schema import Config

__all__ = ["Config"]
