"""Runs the reward functions, each in the worker processes or in this one."""

import contextlib
import functools
import logging
import sys
import weakref
from collections.abc import Callable

import cloudpickle

from greenroom.config.rewards import ScoringConfig
from greenroom.rewards.builtin import by_data_source
from greenroom.rewards.foreign.calling import Failure, TimeLimit, generators_kept
from greenroom.rewards.foreign.pool import Pool, worker_count
from greenroom.rewards.foreign.sending import may_keep_state, pickled
from greenroom.rewards.maths import load_checker, math_reward
from greenroom.rewards.setup import FunctionReward
from greenroom.rewards.verdicts import Call, Caller, Verdict, answerer

log = logging.getLogger(__name__)

Answer = list[Verdict | Failure] | Failure


class Functions:
    """`rewards` is keyed as `Call.reward` is."""

    def __init__(self, rewards: dict[int, FunctionReward], config: ScoringConfig) -> None:
        self._timeout = config.timeout
        self._here = {place: _caller(reward, reward.function) for place, reward in rewards.items()}
        self._away = {place: sent for place, reward in rewards.items() if (sent := _for_workers(reward, config))}
        self._pool: Pool | None = None
        if self._away:
            size = worker_count(config.workers)
            self._pool = Pool(cloudpickle.dumps(functools.partial(answerer, self._away)), size, config.timeout)
            weakref.finalize(self, self._pool.close)
            if failure := self._pool.check():
                names = ", ".join(f"`{rewards[place].name}`" for place in self._away)
                log.warning("%s %s. Scoring runs in the main process.", names, failure.summary)
                self.close()

    def is_away(self, reward: int) -> bool:
        return reward in self._away

    def start(self, call: Call) -> Callable[[], Answer]:
        """Hand a call of a function that is away to the workers, and return what waits for its answer."""
        assert self._pool
        return self._pool.submit(call)

    def run(self, reward: int, calls: list[Call]) -> list[Answer]:
        """Make calls of one function and wait for them. In this process they are made in order."""
        if self.is_away(reward):
            return [wait() for wait in [self.start(call) for call in calls]]
        caller = self._here[reward]
        if caller.prepare:
            caller.prepare()
        with generators_kept(), contextlib.redirect_stdout(sys.stderr), TimeLimit(self._timeout) as limit:
            return [limit.call(caller, call) for call in calls]

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool, self._away = None, {}


def _caller(reward: FunctionReward, function: object) -> Caller:
    prepare = load_checker if reward.function in (math_reward, by_data_source) else None
    return Caller(function, reward.kwargs, reward.signature.style.name, reward.signature.hooks, prepare)


def _for_workers(reward: FunctionReward, config: ScoringConfig) -> Caller | None:
    if config.workers == 0:
        return None
    if config.workers == "auto" and not reward.reference and may_keep_state(reward.function):
        log.info(
            "The reward `%s` may keep state, so it runs in the main process. "
            "If it keeps none, set scoring.workers to a number to run it side by side.",
            reward.name,
        )
        return None
    try:
        cloudpickle.dumps(reward.kwargs)
        return _caller(reward, reward.reference or pickled(reward.function))
    except Exception as error:
        log.warning(
            "The reward `%s` can't be sent to a worker (%s), so it runs in the main process.", reward.name, error
        )
        return None
