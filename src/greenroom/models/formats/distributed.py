"""torch's distributed checkpoint format, read without importing or running anything that its pickle names."""

import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from greenroom.errors import InputError
from greenroom.models.formats.checkpoint import Shape, Stored, refusing

_REAL = {("torch", "Size"): tuple, ("collections", "OrderedDict"): OrderedDict}
# Early releases of Python 3.11 pickle an enum's member as a call of `getattr`.
_INERT_FUNCTIONS = {("torch.serialization", "_get_layout"), ("builtins", "getattr")}
_INERT = ("torch.distributed.checkpoint.", "torch.distributed._shard.", "megatron.", "pathlib.")


class _Record:
    """Stands in for every class of torch's or Megatron's. It keeps the fields and does nothing."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _REAL:
            return _REAL[module, name]
        dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if dtype or f"{module}.".startswith(_INERT) or (module, name) in _INERT_FUNCTIONS:
            return _Record
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which a checkpoint has no need of")


class _Piece(NamedTuple):
    """One rank's block of a tensor, and where its bytes are."""

    corner: Shape
    shape: Shape
    file: str
    start: int
    length: int


def list_distributed(folder: Path, wanted: Callable[[str], bool]) -> dict[str, Stored]:
    """The wanted tensors of the checkpoint, each checked to be whole."""
    path = folder / ".metadata"
    size_of = cache(partial(_file_size, folder))
    tensors = {}
    with refusing(f"{path} can't be read as a distributed checkpoint's metadata"), path.open("rb") as stream:
        metadata = _Unpickler(stream).load()
        places = {(index.fqn, getattr(index, "offset", None)): place for index, place in metadata.storage_data.items()}
        for key, entry in metadata.state_dict_metadata.items():
            if hasattr(entry, "chunks") and wanted(key):
                pieces = [_piece(chunk, places[key, chunk.offsets]) for chunk in entry.chunks]
                _check_whole(folder, key, entry.size, pieces, size_of)
                tensors[key] = Stored(key, entry.size, partial(_assemble, folder, key, entry.size, pieces), _whole)
    return tensors


def _piece(chunk: Any, place: Any) -> _Piece:
    return _Piece(chunk.offsets, chunk.sizes, place.relative_path, place.offset, place.length)


def _file_size(folder: Path, file: str) -> int:
    if Path(file).name != file:
        raise InputError(f"{folder / '.metadata'} lists {file!r}, which is outside that folder")
    if not (folder / file).is_file():
        raise InputError(f"{folder} lacks the shard {file!r}; copy it again")
    return (folder / file).stat().st_size


def _check_whole(folder: Path, key: str, shape: Shape, pieces: list[_Piece], size_of: Callable[[str], int]) -> None:
    for piece in pieces:
        if piece.start + piece.length > size_of(piece.file):
            raise InputError(f"{folder / piece.file} is cut off, part-way through {key}; copy it again")
    if sum({piece.corner: math.prod(piece.shape) for piece in pieces}.values()) != math.prod(shape):
        raise InputError(f"{folder} holds only a part of {key}: not every rank's shard was saved")


def _assemble(folder: Path, key: str, shape: Shape, pieces: list[_Piece]) -> torch.Tensor:
    whole = torch.zeros(shape)
    for piece in pieces:
        with refusing(f"{key} in {folder / piece.file} is damaged"), (folder / piece.file).open("rb") as stream:
            stream.seek(piece.start)
            try:
                block = torch.load(io.BytesIO(stream.read(piece.length)), "cpu", weights_only=True)
            except pickle.UnpicklingError as error:  # torch's own message advises running the file's code
                raise ValueError("it is not a plain tensor") from error
            region = tuple(slice(start, start + size) for start, size in zip(piece.corner, piece.shape, strict=True))
            whole[region] = block.reshape(piece.shape)
    return whole


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
