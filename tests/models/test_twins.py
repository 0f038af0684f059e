"""Which copy of a common beginning each sequence reads in a decode step."""

import random

import pytest

from greenroom.models.compiled.twins import regrouped, twins_of

SYSTEM = [1] * 20


def tokens_read(sequences, pairs):
    """The distinct places in the cache that a step reads."""
    return len(
        {
            (twin if place < shared else slot, place)
            for slot, (twin, shared) in enumerate(pairs)
            for place in range(len(sequences[slot]))
        }
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_sequence_reads_only_tokens_that_are_its_own_too(seed):
    draw, live, twins = random.Random(seed), [], []
    for _ in range(40):
        if draw.random() < 0.5:
            admitted = [draw.choices([1, 2], [5, 1], k=draw.randint(1, 9)) for _ in range(draw.randrange(12))]
            live, twins = live + admitted, twins + twins_of(admitted, len(live))
        else:
            kept = draw.sample(range(len(live)), draw.randint(0, len(live)))
            live, twins = [live[slot] for slot in kept], regrouped([twins[slot] for slot in kept])
        for each, (twin, shared) in zip(live, twins, strict=True):
            assert 0 <= shared <= min(len(each), len(live[twin])) and each[:shared] == live[twin][:shared]


@pytest.mark.parametrize(
    ("sequences", "read"),
    [
        ([[*SYSTEM, prompt] for prompt in range(8)], 20 + 8),
        ([[*SYSTEM, prompt] for prompt in range(2)] * 3, 20 + 1 + 3),
        ([[*SYSTEM, *[prompt] * 10] for prompt in range(2)] * 8, 2 * 30),
        ([[*SYSTEM, *[prompt] * 10, sample] for prompt in range(2) for sample in range(8)], 2 * 30 + 16),
        ([[*SYSTEM, sample // 2, sample] for sample in range(8)], 20 + 7 + 8),
    ],
    ids=["a system prompt", "short questions", "long questions", "resumed samples", "samples that start alike"],
)
def test_what_is_common_is_read_about_once(sequences, read):
    sequences = random.Random(0).sample(sequences, len(sequences))
    assert tokens_read(sequences, twins_of(sequences, 0)) == read


def test_samples_go_on_sharing_when_their_twin_has_ended():
    sequences = [[*SYSTEM, sample] for sample in range(8)]
    twins = twins_of(sequences, 0)
    assert twins[0].slot == 0 and tokens_read(sequences[1:], regrouped(twins[1:])) == 20 + 7
