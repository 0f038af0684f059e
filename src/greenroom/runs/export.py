"""Hugging Face folders from a checkpoint. They are copies of its files, so no model is loaded."""

import json
import logging
import shutil
from pathlib import Path

from greenroom.errors import InputError
from greenroom.runs.checkpoint import MANIFEST, Checkpoint, newest_whole
from greenroom.runs.disk import publishing

log = logging.getLogger(__name__)

_STAMP = "trained.json"
_WHAT_TO_NAME = "Name a run's output_dir, or one of its checkpoints/step_N."


def export_checkpoint(source: Path, destination: Path, best: bool = False) -> list[Path]:
    """Write each role of a checkpoint, or of a run's newest or best one, as a folder under `destination`."""
    try:
        checkpoint = _choose(source, best)
    except OSError as error:
        raise InputError(f"can't read {source}: {error.strerror}. {_WHAT_TO_NAME}") from error
    folders = [destination / role for role in checkpoint.roles]
    try:
        if taken := next((folder for folder in folders if folder.exists()), None):
            raise InputError(f"{taken} already exists. Remove it, or export to another folder.")
        destination.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"can't make the folder {destination}: {error.strerror}. Export to another one.") from error
    log.info("Exporting step %d, from %s.", checkpoint.state.step, checkpoint.path)
    copy_roles(checkpoint, destination)
    return folders


def copy_roles(checkpoint: Checkpoint, destination: Path) -> None:
    """Bring `actor/` and `critic/` up to the checkpoint's step. A folder that is there already is left alone."""
    stamp = json.dumps({"step": checkpoint.state.step})
    for role in checkpoint.roles:
        folder = destination / role
        if (folder / _STAMP).is_file() and (folder / _STAMP).read_bytes() == stamp.encode():
            continue
        with publishing(folder) as draft:
            for name in checkpoint.files:
                if name.startswith(f"{role}/"):
                    copy = draft / name.removeprefix(f"{role}/")
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(checkpoint.path / name, copy)
            (draft / _STAMP).write_text(stamp)


def _choose(source: Path, best: bool) -> Checkpoint:
    if not source.is_dir():
        raise InputError(f"{source} is not a folder. {_WHAT_TO_NAME}")
    if (source / MANIFEST).exists() or (source / "state.json").exists():
        if best:
            raise InputError(f"{source} is one checkpoint. Name its run to have the best one chosen.")
        return Checkpoint.open(source)
    checkpoint, damaged = newest_whole(source / "checkpoints" if (source / "checkpoints").is_dir() else source)
    if checkpoint is None:
        raise InputError(f"{source} holds no checkpoint. {_WHAT_TO_NAME}")
    for fault in damaged.values():
        log.warning("%s. It is passed over.", fault)
    if not best:
        return checkpoint
    if checkpoint.state.best is None:
        raise InputError(f"{source} has kept no best checkpoint. That takes checkpoint.keep_best=true and data.eval.")
    return Checkpoint.open(checkpoint.path.with_name(f"step_{checkpoint.state.best['step']}"))
