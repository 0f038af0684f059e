"""Keeps watch on a run: writes the report's details, warns of what is going wrong, and feeds the trackers."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from greenroom.config import Config
from greenroom.runs.details import step_details
from greenroom.runs.diagnoses import History, diagnose
from greenroom.runs.logs import Log
from greenroom.runs.trackers import Trackers
from greenroom.types import Episode, Metrics
from greenroom.world import World

log = logging.getLogger(__name__)


class Monitor:
    """Every rank has one, and the first rank's does the work. The folder must have been rewound to `step`."""

    def __init__(self, path: Path, world: World, config: Config, tokenizer: Any, step: int) -> None:
        self._path, self._world, self._config, self._tokenizer = path, world, config, tokenizer
        self._details, self._history = Log(path / "details.jsonl"), History(config.rollout.lag)
        self._warned: set[str] = set()
        self._trackers: Trackers | None = None
        world.on_main(lambda: self._open(step))

    def observe(self, metrics: Metrics, ended: Sequence[Episode]) -> None:
        self._world.on_main(lambda: self._observe(metrics, ended))

    def flush(self) -> None:
        self._world.on_main(self._details.flush)

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()

    def _open(self, step: int) -> None:
        self._details.cut_back(step)
        if step < self._config.steps:
            for metrics in Log(self._path / "metrics.jsonl"):
                self._history.add(metrics)
            self._trackers = Trackers(self._path, self._config, step)

    def _observe(self, metrics: Metrics, ended: Sequence[Episode]) -> None:
        step = int(metrics["step"])
        self._details.append([step_details(ended, step, self._tokenizer, self._config.advantage.gamma)])
        if self._trackers:
            self._trackers.log(metrics)
        self._history.add(metrics)
        for diagnosis in diagnose(self._history):
            if diagnosis.title not in self._warned:
                self._warned.add(diagnosis.title)
                log.warning("Step %d: %s", step, diagnosis)
