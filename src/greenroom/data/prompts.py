"""A data set as tasks, each tokenized when it is asked for."""

import hashlib
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate, islice, pairwise
from typing import Any

from greenroom.config.data import DataConfig
from greenroom.data.columns import Columns
from greenroom.data.encoder import Encoder
from greenroom.data.layout import find_layout
from greenroom.data.messages import is_empty
from greenroom.data.rows import Rows
from greenroom.data.sources import open_rows
from greenroom.errors import InputError
from greenroom.text import printable
from greenroom.types import Task

SAMPLED_ROWS = 200  # of each file, to find nested columns and messages
COUNTED_ROWS = 1000  # data up to this size is tokenized at the start, to count what is left out
SEARCHED_ROWS = 10_000  # `sample` gives up after so many, so that data with no usable row fails quickly


def open_prompts(
    source: Any,
    config: DataConfig,
    tokenizer: Any,
    context: int | None,
    tools: list[dict] | None = None,
    *,
    held_out: bool = False,
    needs_prompt: bool = True,
) -> "Prompts":
    """Open `config.train`, `config.eval`, or Python's rows, for a model that reads `context` tokens."""
    encoder = Encoder(tokenizer, config, tools)
    limits = [limit for limit in (config.max_prompt_tokens, context and context - 1) if limit is not None]
    return Prompts(open_rows(source, config, held_out), config, encoder, min(limits, default=None), needs_prompt)


class Prompts:
    """The rows of one or more files, end to end. Each file may have its own columns."""

    def __init__(
        self, parts: list[Rows], config: DataConfig, encoder: Encoder, max_tokens: int | None, needs_prompt: bool
    ) -> None:
        self._parts, self._max_tokens = parts, max_tokens
        self.encoder = encoder
        self._layouts = [find_layout(_columns(rows), config, needs_prompt) for rows in parts]
        self._starts = [0, *accumulate(map(len, parts))]
        self.name = parts[0].name if len(parts) == 1 else f"{parts[0].name} and {len(parts) - 1} more"
        self.columns = list(dict.fromkeys(name for rows in parts for name in rows.columns))
        self.prompt_column = self._layouts[0].prompt_column
        self.answer_column = next((layout.answer_column for layout in self._layouts if layout.answer_column), None)
        self.fingerprint = hashlib.sha256(b"".join(rows.digest for rows in parts)).hexdigest()[:32]

    def __len__(self) -> int:
        return self._starts[-1]

    def task(self, row: int) -> Task | None:
        """The task in this row, or None if its prompt is empty or too long."""
        task = self._build(row)
        return task if task and self._fits(task) else None

    def sample(self, n: int) -> list[Task]:
        """Up to `n` usable tasks: one from each of `n` equal stretches of the data."""
        starts = _spread(len(self), n)
        tasks: list[Task] = []
        for start, end in pairwise([*starts, len(self)]):
            rows = (start + offset for offset in _spread(end - start, max(1, SEARCHED_ROWS // len(starts))))
            tasks += islice(filter(None, map(self.task, rows)), 1)
        return tasks

    def why_left_out(self, row: int) -> str:
        """For a row that `task` leaves out: where it is, and the reason."""
        part, index = self._locate(row)
        task = self._build(row)
        fault = f"has {len(task.ids):,} tokens, over the limit of {self._max_tokens:,}" if task else "is empty"
        return f"{self._parts[part].where(index)}: the prompt {fault}"

    def describe(self) -> str:
        """One line on what was found."""
        prompts = " / ".join(dict.fromkeys(layout.origin for layout in self._layouts))
        answers = " / ".join(dict.fromkeys(repr(layout.answer_column) for layout in self._layouts))
        facts = [
            f"{len(self):,} row{'s' * (len(self) != 1)} from {self.name}",
            f"prompt {prompts}",
            f"answer in {answers}" if self.answer_column else "no answer column",
            "chat template" if self.encoder.chat else "plain text",
        ]
        if not self.encoder.chat and any(layout.has_messages for layout in self._layouts):
            facts[-1] += " (messages are joined by blank lines)"
        if any(layout.has_replies for layout in self._layouts):
            facts.append("closing assistant messages are kept out of prompts")
        return printable("; ".join([*facts, *self._shortfalls]))

    @cached_property
    def _shortfalls(self) -> list[str]:
        exact = len(self) <= COUNTED_ROWS
        tasks = [self._build(row) for row in _spread(len(self), COUNTED_ROWS if exact else SAMPLED_ROWS)]
        empty = tasks.count(None)
        long = sum(not self._fits(task) for task in tasks if task)
        counts = [f"{empty} empty"] * bool(empty) + [f"{long} over {self._max_tokens} tokens"] * bool(long)
        scope = "" if exact else f" of {len(tasks)} sampled"
        facts = [f"{empty + long}{scope} left out ({', '.join(counts)})"] if counts else []
        if self.answer_column and (blank := sum(_is_blank(task.answer) for task in tasks if task)):
            facts.append(f"{blank}{scope} with no answer")
        return facts

    def _locate(self, row: int) -> tuple[int, int]:
        if not 0 <= row < len(self):
            raise IndexError(f"no row {row} among {len(self)}")
        part = bisect_right(self._starts, row) - 1
        return part, row - self._starts[part]

    def _build(self, row: int) -> Task | None:
        part, index = self._locate(row)
        values = self._parts[part][index]
        columns = dict.fromkeys(self.columns) | values
        try:
            prompt, answer = self._layouts[part].read(values)
            if prompt is None:  # an environment's `start` is to write it
                return Task(row, "", "", (), answer, columns)
            if is_empty(prompt):
                return None
            text, ids = self.encoder.encode(prompt)
        except ValueError as error:
            raise InputError(f"{self._parts[part].where(index)}: {error}") from None
        return Task(row, prompt, text, ids, answer, columns) if ids else None

    def _fits(self, task: Task) -> bool:
        return self._max_tokens is None or len(task.ids) <= self._max_tokens


def _columns(rows: Rows) -> Columns:
    if not len(rows):
        raise InputError(f"There are no rows in {rows.name}.")
    return Columns(rows.name, rows.columns, [rows[index] for index in _spread(len(rows), SAMPLED_ROWS)])


def _is_blank(answer: Any) -> bool:
    return answer is None or (isinstance(answer, str) and not answer.strip())


def _spread(size: int, count: int) -> list[int]:
    """Up to `count` places in `range(size)`, evenly apart."""
    count = min(size, count)
    return [place * size // count for place in range(count)]
