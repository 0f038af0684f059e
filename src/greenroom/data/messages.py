"""Chat messages, from the forms in which files hold them."""

import ast
import contextlib
import re
from typing import Any

from pydantic_core import from_json

from greenroom.types import Message

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
_SERIALISED = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def as_prompt(value: Any) -> str | list[Message]:
    """A cell as text or as messages. Raises ValueError if it is neither."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return as_prompt(_parse(value)) if _SERIALISED.match(value) else value
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, list | tuple):
        return [_as_message(item) for item in value]
    raise ValueError(f"a prompt should be text or a list of messages, not {value!r:.60}")


def as_conversation(value: Any) -> list[Message]:
    """A cell's messages, or none if it holds anything else."""
    with contextlib.suppress(ValueError):
        if isinstance(prompt := as_prompt(value), list):
            return prompt
    return []


def split_reply(messages: list[Message]) -> tuple[list[Message], str | None]:
    """The conversation up to the assistant's closing messages, and the last of those, which is an answer."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end], messages[-1]["content"] if end < len(messages) else None


def is_empty(prompt: str | list[Message]) -> bool:
    if isinstance(prompt, str):
        return not prompt.strip()
    return not any(message["content"].strip() for message in prompt)


def _parse(cell: str) -> Any:
    """Messages in a table's cell: as JSON, or as pandas writes a list."""
    with contextlib.suppress(ValueError):
        return from_json(cell)
    try:
        # NumPy puts a line break, and no comma, between an array's items. No string literal holds a raw one.
        return list(ast.literal_eval(re.sub(r"\}\n \{", "}, {", cell.strip())))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"the prompt begins as a list of messages, but can't be read as one: {cell!r:.60}") from None


def _as_message(item: Any) -> Message:
    # Parquet gives every message the keys of all others, as nulls, which a chat template would take for present.
    given = {str(key).lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str) or not {"content", "value", "tool_calls"} & given.keys():
        raise ValueError(f"a message should have a role and a content, unlike {item!r:.60}")
    role = role.strip().lower()
    content = message.pop("content" if "content" in message else "value", "")
    return {"role": _ROLES.get(role, role), "content": _as_text(content), **message}


def _as_text(content: Any) -> str:
    if isinstance(content, str | int | float):
        return str(content)
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        return "".join(str(part.get("text") or "") for part in content)
    raise ValueError(f"a message's content should be text alone, not {content!r:.60}")
