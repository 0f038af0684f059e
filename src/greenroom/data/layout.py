"""Where one file keeps its prompts and answers, and how a row is taken apart."""

from typing import Any

from greenroom.config.data import DataConfig
from greenroom.data.columns import ANSWER_NAMES, PROMPT_NAMES, Column, Columns, fold, value_at
from greenroom.data.messages import as_conversation, as_prompt, split_reply
from greenroom.data.rows import Row
from greenroom.data.template import Template
from greenroom.errors import InputError
from greenroom.types import Message

_ANSWER_LIKE = {fold(name) for rank in ANSWER_NAMES for name in rank}


def find_layout(columns: Columns, config: DataConfig, needs_prompt: bool) -> "Layout | Promptless":
    template = None if config.template is None else Template(config.template, columns)
    if prompt := _find_prompt(columns, config, template):
        return Layout(columns, config, prompt, template)
    if needs_prompt:
        raise InputError(
            f"Can't tell which column of {columns.source} holds the prompt. {columns.listing()} "
            "Set data.prompt_column or data.template."
        )
    return Promptless(columns, config)


class Promptless:
    """Rows that only set up an environment, whose `start` writes the prompt."""

    has_messages = has_replies = False
    prompt_column = None
    origin = "from the environment"

    def __init__(self, columns: Columns, config: DataConfig) -> None:
        self._answer = _find_answer(columns, config, taken=None)
        self.answer_column = ".".join(self._answer) if self._answer else None

    def read(self, row: Row) -> tuple[None, Any]:
        return None, value_at(row, self._answer) if self._answer else None


class Layout:
    def __init__(self, columns: Columns, config: DataConfig, prompt: Column, template: Template | None) -> None:
        self._template, self._prompt = template, prompt
        self.has_messages = _has_messages(columns, self._prompt)
        self.has_replies = _has_replies(columns, self._prompt)
        self._answer = _find_answer(columns, config, taken=None if template else prompt)
        reply = (*self._prompt, "-1", "content")
        self._reply_is_answer = self._answer == reply or (self._answer is None and config.answer_column == "auto")
        if self._reply_is_answer and self.has_replies:
            self._answer = reply
        self._refuse_leaks(columns, config)
        self.prompt_column = None if template and not self.has_messages else ".".join(prompt)
        named = ", ".join(repr(".".join(column)) for column in (template.columns if template else [prompt]))
        self.origin = f"from data.template with {named}" if template else f"in {named}"
        self.answer_column = ".".join(self._answer) if self._answer else None

    def read(self, row: Row) -> tuple[str | list[Message], Any]:
        """The row's prompt and answer. Raises ValueError for a row that holds no kind of prompt."""
        prompt: Any = value_at(row, self._prompt)
        reply = None
        if not self._template or self.has_messages or as_conversation(prompt):
            prompt = as_prompt(prompt)
            if isinstance(prompt, list):
                prompt, reply = split_reply(prompt)
        if self._template:
            prompt = self._fill(self._template, row, prompt)
        if self._reply_is_answer:
            return prompt, reply
        return prompt, value_at(row, self._answer) if self._answer else None

    def _fill(self, template: Template, row: Row, prompt: Any) -> str | list[Message]:
        values = {column: value_at(row, column) for column in template.columns}
        if not as_conversation(values.get(self._prompt, prompt)):
            return template.fill(values)
        # In a conversation, the template rewrites the user's last message.
        place = max((place for place, message in enumerate(prompt) if message["role"] == "user"), default=None)
        if place is None:
            raise ValueError("data.template rewrites the user's last message, and this row has none")
        content = template.fill({**values, self._prompt: prompt[place]["content"]})
        return [*prompt[:place], {**prompt[place], "content": content}, *prompt[place + 1 :]]

    def _refuse_leaks(self, columns: Columns, config: DataConfig) -> None:
        for column in self._template.columns if self._template else [self._prompt]:
            if column == self._prompt and self.has_messages and self._reply_is_answer:
                continue  # `read` cuts the reply off
            overlaps = self._answer and all(ours == its for ours, its in zip(column, self._answer, strict=False))
            around = [column[:depth] for depth in range(1, len(column) + (column != self._prompt))]
            in_reply = any(_has_replies(columns, outer) for outer in around)
            # A file may hold its answer twice, as `answer` and `solution`, or again in `extra_info.answer`.
            suspect = self._template and config.answer_column == "auto" and fold(column[-1]) in _ANSWER_LIKE
            if overlaps or in_reply or suspect:
                setting = "data.template" if self._template else "data.prompt_column"
                raise InputError(
                    f"{setting} would put the answer, {'.'.join(column)!r} in {columns.source}, into the prompt. "
                    "If that column is no answer, set data.answer_column to the one that is, or to null."
                )


def _find_prompt(columns: Columns, config: DataConfig, template: Template | None) -> Column | None:
    if config.prompt_column != "auto":
        return columns.require(config.prompt_column, "data.prompt_column")
    if template:
        return next((column for column in template.columns if _has_messages(columns, column)), template.columns[0])
    answer = columns.find(config.answer_column) if config.answer_column else None
    if found := columns.guess(PROMPT_NAMES, "prompt", taken=answer):
        return found
    others = [name for name in columns.names if fold(name) not in _ANSWER_LIKE and (name,) != answer]
    if len(others) == 1 and not any(isinstance(value, int | float) for value in columns.values((others[0],))):
        return (others[0],)
    return None


def _find_answer(columns: Columns, config: DataConfig, taken: Column | None) -> Column | None:
    if config.answer_column == "auto":
        return columns.guess(ANSWER_NAMES, "answer", taken)
    return None if config.answer_column is None else columns.require(config.answer_column, "data.answer_column")


def _has_messages(columns: Columns, column: Column) -> bool:
    return any(map(as_conversation, columns.values(column)))


def _has_replies(columns: Columns, column: Column) -> bool:
    return any(split_reply(as_conversation(value))[1] is not None for value in columns.values(column))
