"""Time the value-head decision on metadata with 100,000 tensors: python benchmarks/head_decision.py

The metadata is in memory already, and every tensor in it is offered as a candidate. The exit status is 1 if a decision
is wrong, or if its slowest repeat takes 0.1 s or more.
"""

import statistics
import sys
import timeit
from functools import partial
from typing import NoReturn

from greenroom.models.critic.head import decide_head
from greenroom.models.formats.checkpoint import Shape, Stored

TENSORS, WIDTH, REPEATS, LIMIT = 100_000, 4096, 9, 0.1
CASES = {  # the head, and whether it should be kept
    "exact key": ({"output_layer.weight": (1, WIDTH), "output_layer.bias": (1,)}, True),
    "behind a pipeline chunk's prefix": ({"model7.module.output_layer.weight": (1, WIDTH)}, True),
    "vocabulary-sized": ({"model7.output_layer.weight": (151_936, WIDTH)}, False),
    "missing": ({}, False),
}


def unreadable(*_: object) -> NoReturn:
    raise AssertionError("the decision read a tensor")


def metadata(head: dict[str, Shape]) -> dict[str, Stored]:
    """A large mixture of experts, with the head last."""
    experts = (f"model{n % 8}.decoder.layers.{n // 1000}.mlp.experts.{n % 1000}" for n in range(TENSORS - len(head)))
    shapes = {f"{expert}.linear_fc1.weight": (2048, WIDTH) for expert in experts} | head
    return {key: Stored(key, shape, unreadable, unreadable) for key, shape in shapes.items()}


def check(name: str, head: dict[str, Shape], should_keep: bool) -> bool:
    tensors = metadata(head)
    decide = partial(decide_head, "checkpoint", tensors, WIDTH, "auto")
    seconds = timeit.repeat(decide, number=1, repeat=REPEATS)
    kept = decide().weight is not None
    print(
        f"{name}: {'kept' if kept else 'fresh'} among {len(tensors):,} tensors; "
        f"median {statistics.median(seconds):.3f} s, slowest {max(seconds):.3f} s"
    )
    return kept == should_keep and max(seconds) < LIMIT


if __name__ == "__main__":
    passed = [check(name, *case) for name, case in CASES.items()]
    sys.exit(not all(passed))
