"""The Python API: the loop, with a run folder around it."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Self

from greenroom.config import Config, load_config
from greenroom.errors import InputError, RunError
from greenroom.runs import settings
from greenroom.runs.checkpoint import Checkpoint, State
from greenroom.runs.display import notices_shown, progress_shown
from greenroom.runs.export import copy_roles
from greenroom.runs.folder import RunFolder
from greenroom.runs.logs import episode_record
from greenroom.runs.stopping import Deadline, Interrupted, Signals
from greenroom.types import Metrics

log = logging.getLogger(__name__)

ConfigSource = Config | Mapping[str, Any] | str | PathLike[str]


def train(config: ConfigSource, reward: Any = None, data: Any = None) -> Metrics:
    """Train or resume until `steps` or the time limit, showing progress. Returns the last step's metrics."""
    with notices_shown(), Trainer(config, reward=reward, data=data) as trainer:
        return trainer._run()


class Trainer:
    """A run, taken one step at a time. It resumes from `output_dir` where that holds a checkpoint.

    `reward` and `data` stand in for the config's `reward` and `data.train`. A trainer closes itself after the last
    step, and after any error.
    """

    def __init__(self, config: ConfigSource, reward: Any = None, data: Any = None) -> None:
        if isinstance(config, Mapping) and _has_callable(config.get("reward")):
            config, reward = {**config, "reward": None}, config["reward"] if reward is None else reward
        config = load_config(config)
        self._deadline = Deadline(config.checkpoint.time_limit)
        self._signals = Signals()
        self._state: State | None = None  # at the last step boundary
        self._checkpoint: Checkpoint | None = None  # the newest
        self._open = True
        self._resources = ExitStack()
        with self._closed_on_error():
            self._folder = RunFolder(Path(config.output_dir).absolute())
            self._resources.callback(self._folder.close)
            self._start(config, reward, data)

    @property
    def config(self) -> Config:
        """The settings in force, with every `auto` resolved."""
        return self._plan.config

    @property
    def steps_done(self) -> int:
        return self._state.step if self._state else 0

    def step(self) -> Metrics:
        """Sample, train, log, evaluate and save, as the config says. Returns the step's metrics."""
        if self.steps_done >= self.config.steps:
            raise InputError(f"the run has taken all of its {self.config.steps} steps. A larger `steps` extends it.")
        if not self._open:
            raise RunError("this Trainer is closed. A new one with the same config resumes the run.")
        with self._closed_on_error(), self._signals.caught():
            try:
                with self._deadline.timing("step"):
                    self._state = self._advance(self.steps_done + 1)
            except Interrupted:
                pass  # nothing was trained, so the boundary before still stands
            else:
                self._save_if_due(self._state)
            if self._signals.received:
                self._stop(self._signals.received.name)
                self._signals.leave_if_received()
        assert self._state
        return dict(self._state.metrics)

    def close(self) -> None:
        """Save any steps that no checkpoint holds yet, and free the folder and the workers."""
        if self._open:
            with self._closed_on_error():
                self._save()
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _start(self, config: Config, reward: Any, data: Any) -> None:
        self._checkpoint = checkpoint = self._folder.newest_checkpoint()
        if checkpoint:
            self._state = checkpoint.state
            config = settings.for_resume(config, checkpoint)

        # These bring torch, so they come after all that can be refused without it.
        from greenroom.build import build
        from greenroom.plan import make_plan

        self._plan = plan = make_plan(config, reward, data, weights=checkpoint.path if checkpoint else None)
        if config.checkpoint.keep_best and plan.eval_prompts is None:
            raise InputError("checkpoint.keep_best goes by eval/reward. Set data.eval to some held-out prompts.")
        self._fingerprints = {"model": settings.model_fingerprint(config.model), "data": plan.prompts.fingerprint}
        if checkpoint:
            settings.refuse_other_data(plan.config, plan.prompts.fingerprint, checkpoint)
            if self.steps_done >= config.steps:
                log.info("The run is already finished, at step %d. A larger `steps` extends it.", self.steps_done)
                self._folder.rewind(self.steps_done)
                self._finish(checkpoint)  # in case it was killed just after its last save
                return
        for line in plan.summary():
            log.info("%s", line)

        self._loop = build(plan, interruptible=self._signals.interruptible)
        self._resources.callback(self._loop.close)
        if checkpoint:
            log.info("Resuming after step %d, from %s.", self.steps_done, checkpoint.path)
            settings.report_changes(plan.config, checkpoint)
            checkpoint.restore_optimizers(self._loop.roles)
            self._loop.pool.restore(checkpoint.state.pool)
        self._folder.record(plan.config)
        self._folder.rewind(self.steps_done)

    def _run(self) -> Metrics:
        # The signals stay caught from one step to the next, so that none can fall between them.
        if self._open:
            with self._signals.caught(), progress_shown(self.steps_done, self.config.steps) as show:
                while self._open:
                    show(self.step())
                    if self._open and self._deadline.near:
                        self._stop("checkpoint.time_limit")
        assert self._state
        return dict(self._state.metrics)

    def _advance(self, step: int) -> State:
        config = self.config
        report = self._loop.step(step)
        figures = {"step": step, **report.metrics}
        if self._plan.eval_prompts is not None and self._is_due(step, config.eval.every):
            with self._signals.held():  # an evaluation samples too, but this step can't be abandoned any more
                figures |= self._loop.evaluate()
        metrics = {name: figure for name, figure in figures.items() if math.isfinite(figure)}
        self._folder.episodes.append(episode_record(episode, step, config.log.tokens) for episode in report.ended)
        self._folder.metrics.append([metrics])

        best = self._state.best if self._state else None
        if metrics.get("eval/reward", -math.inf) > (best["eval/reward"] if best else -math.inf):
            best = metrics
        return State(
            step=step,
            config=config.model_dump(mode="json"),
            fingerprints=self._fingerprints,
            pool=self._loop.pool.state(),
            metrics=metrics,
            best=best if config.checkpoint.keep_best else None,
        )

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self.config.steps or (every is not None and step % every == 0)

    def _save_if_due(self, state: State) -> None:
        if self._is_due(state.step, self.config.checkpoint.every) or state.best is state.metrics:
            self._save()
        if self._checkpoint and state.step == self.config.steps:
            self._finish(self._checkpoint)

    def _save(self) -> None:
        if self._state is None or (self._checkpoint and self._checkpoint.state is self._state):
            return
        with self._deadline.timing("save"):
            # The logs go first: a checkpoint must never be ahead of them.
            self._folder.metrics.flush()
            self._folder.episodes.flush()
            path = self._folder.checkpoints / f"step_{self._state.step}"
            self._checkpoint = Checkpoint.write(path, self._state, self._loop.roles, self._plan.tokenizer)
            self._folder.prune(self.config.checkpoint.keep, self._checkpoint)

    def _finish(self, last: Checkpoint) -> None:
        self._folder.prune(self.config.checkpoint.keep, last)
        copy_roles(last, self._folder.path)
        if best := last.state.best:
            log.info("The best eval/reward was %.4g, in checkpoints/step_%d.", best["eval/reward"], best["step"])
        log.info("The trained model is in %s.", self._folder.path / "actor")
        self._release()

    def _stop(self, cause: str) -> None:
        if self._open:
            self.close()
            saved = f"with step {self.steps_done} saved" if self._state else "before the first step ended"
            log.warning("Stopped by %s, %s. The same command resumes.", cause, saved)

    def _release(self) -> None:
        self._open = False
        self._resources.close()

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        """Close without saving: the roles may be half-way through a step, or ruined."""
        try:
            yield
        except BaseException:
            self._release()
            raise


def _has_callable(reward: Any) -> bool:
    entries = reward if isinstance(reward, list | tuple) else [reward]
    return any(callable(entry.get("function") if isinstance(entry, Mapping) else entry) for entry in entries)
