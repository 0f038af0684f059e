"""Writes train.jsonl and eval.jsonl beside this file. No pair of numbers is in both with the same operation."""

import json
import random
from itertools import product
from pathlib import Path

THINGS = ["apples", "books", "coins", "pencils", "marbles", "eggs", "cards", "shells"]
SUMS = [
    "A box holds {a} {things}. {b} more are put in. How many {things} are in the box now?",
    "There are {a} {things} on a table and {b} on a shelf. How many {things} are there in all?",
]
DIFFERENCES = [
    "A box holds {a} {things}. {b} are taken out. How many {things} are left?",
    "A shop had {a} {things} and sold {b}. How many {things} does it still have?",
]
HELD_OUT = 200


def main() -> None:
    draw = random.Random(0)
    pairs = list(product(range(2, 25), repeat=2))
    facts = [(SUMS, a, b, a + b) for a, b in pairs] + [(DIFFERENCES, a, b, a - b) for a, b in pairs if a > b]
    draw.shuffle(facts)
    rows = [
        {"question": draw.choice(wordings).format(a=a, b=b, things=draw.choice(THINGS)), "answer": str(answer)}
        for wordings, a, b, answer in facts
    ]
    for name, part in [("eval.jsonl", rows[:HELD_OUT]), ("train.jsonl", rows[HELD_OUT:])]:
        Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    main()
