"""Training in a second thread. Sampling keeps the main one, where rewards can use signals."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class Background:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def doing(self, work: Callable[[], None]) -> Iterator[None]:
        """Run `work` beside the block. Leaving the block waits for it, and raises what it raised."""
        errors: list[BaseException] = []
        thread = threading.Thread(target=self._run, args=(work, errors), name="greenroom-learner", daemon=True)
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        thread.start()
        try:
            yield
        except Exception:  # but not a second Ctrl-C, which leaves at once
            thread.join()
            raise
        thread.join()
        if errors:
            raise errors[0]

    def _run(self, work: Callable[[], None], errors: list[BaseException]) -> None:
        try:
            if self._stream is not None:
                torch.cuda.set_stream(self._stream)  # and its device, for this thread alone
            work()
            if self._stream is not None:
                self._stream.synchronize()
        except BaseException as error:
            errors.append(error)
