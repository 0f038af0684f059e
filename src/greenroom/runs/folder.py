"""The run folder: who may write to it, and what it keeps."""

import itertools
import json
import logging
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from greenroom.config import Config, dump_config
from greenroom.errors import InputError
from greenroom.runs import disk
from greenroom.runs.checkpoint import MANIFEST, Checkpoint, checkpoints_in, newest_whole
from greenroom.runs.logs import Log

log = logging.getLogger(__name__)

# Many folders have a config.yaml. This line tells ours from the others.
_HEADER = "# The resolved settings of a Greenroom run."


class RunFolder:
    """Holds the folder's lock until `close`. Opening it and finding a checkpoint change nothing in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.metrics = Log(path / "metrics.jsonl")
        self.episodes = Log(path / "episodes.jsonl")
        self.details = Log(path / "details.jsonl")
        self._logs = (self.metrics, self.episodes, self.details)
        self._lock = FileLock(path / ".lock", thread_local=False)
        self._damaged: list[Path] = []
        try:
            self._made = [folder for folder in (path, *path.parents) if not folder.exists()]
            path.mkdir(parents=True, exist_ok=True)
            self._refuse_if_foreign()
            self._lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"another run is using {path}. Stop it (in Python, close its Trainer), or choose another output_dir."
            ) from None
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"can't use {path} as output_dir: {cause}. Choose another one.") from error

    def newest_checkpoint(self) -> Checkpoint | None:
        checkpoint, damaged = newest_whole(self.checkpoints)
        for fault in damaged.values():
            log.warning("%s. It is kept, and passed over for the one before.", fault)
        self._damaged = list(damaged)
        if checkpoint is None and (self.path / "actor").exists():
            raise InputError(
                f"{self.path} has a trained actor/ but no checkpoint to resume from, and starting again would "
                "overwrite it. Choose another output_dir."
            )
        return checkpoint

    def record(self, config: Config) -> None:
        with disk.publishing(self.path / "config.yaml") as draft:
            draft.write_text(f"{_HEADER}\n{dump_config(config)}", encoding="utf-8")

    def rewind(self, step: int) -> None:
        """Leave the folder as it stood when `step` was saved."""
        with disk.writing(self.path):
            self.checkpoints.mkdir(exist_ok=True)
            disk.sweep(self.path)
            disk.sweep(self.checkpoints)
            for path in self._damaged:
                names = (path.with_name(f"{path.name}.damaged{count or ''}") for count in itertools.count())
                aside = path.rename(next(name for name in names if not name.exists()))
                log.warning("The damaged checkpoint is now %s.", aside)
            for each in self._logs:
                each.cut_back(step)
            self._unstamp_after(step)
            disk.flush(self.path)

    def flush_logs(self) -> None:
        for each in self._logs:
            each.flush()

    def prune(self, keep: int, newest: Checkpoint) -> None:
        if newest.state.failing:
            return  # an older one may be the last that is good
        best = newest.state.best["step"] if newest.state.best else None
        for step, path in list(checkpoints_in(self.checkpoints).items())[keep:]:
            if step != best:
                with disk.writing(path):
                    disk.remove(path)

    def close(self) -> None:
        if not self._lock.is_locked:
            return
        with suppress(OSError):
            if [path.name for path in self.path.iterdir()] == [".lock"]:  # the run never began: leave no trace
                (self.path / ".lock").unlink()
                for folder in self._made:
                    folder.rmdir()
        self._lock.release()

    def _unstamp_after(self, step: int) -> None:
        """A model from a step that is to be taken again must not pass for the one that will come of it."""
        for role in ("actor", "critic"):
            stamp = self.path / role / "trained.json"
            with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
                if json.loads(stamp.read_bytes())["step"] > step:
                    stamp.unlink()

    def _refuse_if_foreign(self) -> None:
        found = sorted(path.name for path in self.path.iterdir() if not _is_bystander(path))
        if found and not self._is_a_run():
            raise InputError(
                f"output_dir {self.path} is not a Greenroom run, and already holds {found[0]}"
                f"{' and more' if found[1:] else ''}. Choose a new or empty folder."
            )

    def _is_a_run(self) -> bool:
        config = self.path / "config.yaml"
        if config.is_file():
            with config.open("rb") as stream:
                if _HEADER.encode() in stream.read(200):
                    return True
        saved = checkpoints_in(self.checkpoints).values()
        return any((path / MANIFEST).exists() and (path / "actor_optimizer.json").exists() for path in saved)


def _is_bystander(path: Path) -> bool:
    """Whether a shell, a scheduler or the system may have put this in an otherwise new folder."""
    return path.name.startswith(".") or path.name == "lost+found" or path.suffix in (".log", ".out", ".err")
