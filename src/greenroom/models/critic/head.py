"""Whether a checkpoint's value head is kept, decided from names and shapes alone."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from greenroom.errors import InputError
from greenroom.models.formats.checkpoint import Stored, listing

HeadMode = Literal["auto", "keep", "reset"]

# The last three are vocabulary-sized in a policy, so a message names one of the others if it can.
HEAD_NAMES = (
    "score",
    "classifier",
    "v_head.summary",
    "value_head",
    "reward_head",
    "lm_head",
    "embed_out",
    "output_layer",
)
_CHUNK = re.compile(r"(?:model|chunk)[_.]?(\d+)\.")


@dataclass(frozen=True)
class HeadDecision:
    reason: str
    weight: Stored | None = None  # None for a fresh head
    bias: Stored | None = None


def decide_head(
    checkpoint: str, tensors: Mapping[str, Stored], width: int, mode: HeadMode, own_name: str | None = None
) -> HeadDecision:
    """Choose among `tensors`, those outside the backbone. `own_name` is what the checkpoint's config calls its head."""
    wanted = f"the shape wanted is {[1, width]}"
    known = _find(tensors, (own_name, *HEAD_NAMES) if own_name else HEAD_NAMES)
    scalar = [key for key, tensor in tensors.items() if is_scalar(tensor)]
    key = next(iter([key for key in known if tensors[key].shape[:1] == (1,)] or scalar or known), None)
    found = f"{checkpoint} has {_describe(tensors[key]) if key else 'no value head'}"
    if mode == "reset":
        return HeadDecision(f"critic.head is reset: {found}; {wanted}")
    _refuse_doubt(checkpoint, [tensors[key] for key in scalar], recognised=set(scalar) <= set(known))

    if key and tensors[key].shape == (1, width):
        bias = tensors.get(key.removesuffix("weight") + "bias")
        if bias is None or bias.shape == (1,):
            return HeadDecision(f"{found}; {wanted}", tensors[key], bias)
        found, wanted = f"{checkpoint} has {_describe(bias)}", "the shape wanted is [1]"
    if mode == "keep":
        raise InputError(f"critic.head is keep, but {found}; {wanted}. Set critic.head=auto for a fresh head.")
    return HeadDecision(f"{found}; {wanted}")


def is_scalar(tensor: Stored) -> bool:
    """Whether it is the weight of a linear layer with one output."""
    return len(tensor.shape) == 2 and tensor.shape[0] == 1


def _find(tensors: Mapping[str, Stored], names: tuple[str, ...]) -> list[str]:
    """The weights with one of these names: exact keys first, then those behind any prefix."""
    by_suffix = defaultdict(list)
    suffixes = tuple(f".{name}.weight" for name in names)
    for key in tensors:
        if key.endswith(suffixes):
            by_suffix[next(suffix for suffix in suffixes if key.endswith(suffix))].append(key)
    exact = [f"{name}.weight" for name in names if f"{name}.weight" in tensors]
    return exact + [key for suffix in suffixes for key in sorted(by_suffix[suffix])]


def _refuse_doubt(checkpoint: str, scalar: list[Stored], recognised: bool) -> None:
    """A trained head is never dropped or guessed at: one of another name may be the last layer of several."""
    if len(scalar) > 1:
        raise InputError(
            f"{checkpoint} has {len(scalar)} value heads: {listing(sorted(map(_describe, scalar)))}. "
            "Remove all but one, or set critic.head=reset for a fresh head."
        )
    if not recognised:
        name = scalar[0].key.removesuffix(".weight")
        raise InputError(
            f"{checkpoint} has {_describe(scalar[0])}, which looks like a value head of an unknown layout. "
            f'If that one linear layer is the whole head, add "value_head_prefix": "{name}" to its config.json. '
            "Otherwise set critic.head=reset for a fresh head."
        )


def _describe(tensor: Stored) -> str:
    chunk = _CHUNK.match(tensor.key)
    return f"{tensor.key}{f' (pipeline chunk {chunk[1]})' if chunk else ''} of shape {list(tensor.shape)}"
