"""Several workers behind one queue."""

import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal

import cloudpickle

from greenroom.rewards.foreign.calling import Failure
from greenroom.rewards.foreign.worker import Worker

# Requests travel in parcels of about this much work, so that a quick function isn't outweighed by its postage.
_PARCEL_SECONDS = 0.02

_Parcel = tuple[list[bytes], Future[list[Any]]]


def worker_count(setting: int | Literal["auto"]) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(max(cores, 2), 8) if setting == "auto" else setting


class Pool:
    """Answers requests side by side. See Worker for `recipe`. A process starts only when the others are busy."""

    def __init__(self, recipe: bytes, size: int, timeout: float) -> None:
        self._timeout = timeout
        self._workers = [Worker(recipe) for _ in range(size)]
        self._idle = list(self._workers)  # a stack, so that the warmest is taken first
        self._parcels: queue.SimpleQueue[_Parcel | None] = queue.SimpleQueue()
        self._open: _Parcel = ([], Future())
        self._seconds_each = _PARCEL_SECONDS
        for _ in self._workers:
            threading.Thread(target=self._deliver, daemon=True).start()

    def check(self) -> Failure | None:
        """Start one worker, and say if it can't load the recipe. For use before the first request."""
        return self._idle[-1].start()

    def submit(self, request: Any) -> Callable[[], Any]:
        """Queue a request. What is returned waits for its result, or its Failure."""
        try:
            pickled = cloudpickle.dumps(request)
        except Exception as error:
            failure = Failure("unsent", f"could not be sent its arguments ({error}); set scoring.workers=0")
            return lambda: failure
        requests, results = self._open
        place = len(requests)
        requests.append(pickled)
        if len(requests) * self._seconds_each >= _PARCEL_SECONDS:
            self.flush()

        def wait() -> Any:
            self.flush()
            return results.result()[place]

        return wait

    def flush(self) -> None:
        """Send off the requests that are waiting for company."""
        if self._open[0]:
            parcel, self._open = self._open, ([], Future())
            self._parcels.put(parcel)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
            self._parcels.put(None)

    def _deliver(self) -> None:
        while parcel := self._parcels.get():
            requests, results = parcel
            worker = self._idle.pop()
            try:
                answers = worker.run(requests, self._timeout)
            except Exception as error:  # whoever waits for these must not wait for ever
                worker.close()
                answers = [Failure.of(error)] * len(requests)
            self._seconds_each = max(worker.seconds / len(requests), self._seconds_each * 0.8 ** len(requests))
            self._idle.append(worker)
            results.set_result(answers)
