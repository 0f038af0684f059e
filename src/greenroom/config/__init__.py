"""The config: its schema, and how it is read. Nothing here imports torch, so a typo is reported at once."""

from greenroom.config.files import dump_config, load_config
from greenroom.config.schema import Config

__all__ = ["Config", "dump_config", "load_config"]
