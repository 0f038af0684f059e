"""A config from a file, a dict and overrides; and back to a file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from greenroom.config.document import MAX_BYTES, Bare, parse
from greenroom.config.paths import anchored
from greenroom.config.problems import show
from greenroom.config.schema import Config, own_names
from greenroom.config.settings import Settings, from_overrides, interpret, overlay
from greenroom.errors import InputError
from greenroom.text import read_text


def load_config(source: Config | Mapping[str, Any] | str | Path | None, overrides: Sequence[str] = ()) -> Config:
    """The config in `source`, changed by `key=value` overrides, with absolute paths."""
    here = Path.cwd()
    settings, base = _read(Path(source)) if isinstance(source, str | os.PathLike) else (source, here)
    if not isinstance(settings, Config | Mapping | None):
        raise InputError(f"a config is a Config, a dict or the path of a file, not {show(settings)}")
    merged = anchored({"output_dir": Config.model_fields["output_dir"].default}, here)
    # Each layer takes Greenroom's own names first, so an override wins whichever name the file used.
    for layer, folder in (interpret(settings or {}), base), (from_overrides(overrides), here):
        merged = overlay(merged, anchored(own_names(layer), folder))
    return Config(**merged)


def dump_config(config: Config) -> str:
    """YAML with every key. It loads back equal, given the absolute paths that `load_config` makes."""
    return to_yaml(config.model_dump(mode="json"))


def to_yaml(settings: Settings) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=float("inf"))


def _read(path: Path) -> tuple[Settings, Path]:
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on an unknown ~name)
    if os.path.isdir(path):  # noqa: PTH112 (never raises)
        raise InputError(f"{path} is a folder: name the config file, as in {path / 'config.yaml'}")
    settings = parse(read_text(path, MAX_BYTES), str(path))
    if not isinstance(settings, dict | None):
        raise InputError(f"{path} must hold settings, as in `model: my-model`, not {show(settings)}")
    return settings or {}, path.absolute().parent


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML alone would leave `1e-5` unquoted, and spread a line break over several lines.
        stays_text = text.isprintable() and Bare(text).typed() == text and text != "None"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if stays_text else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_multi_representer(dict, _Dumper.represent_dict)
