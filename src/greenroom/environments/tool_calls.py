"""Finds the tool calls in a turn, in the forms that chat models write them. They are read as data, never run."""

import contextlib
import re
from typing import Any, NamedTuple

from pydantic_core import from_json  # unlike json.loads, it refuses deep nesting cleanly

_OPENER = re.compile(r"<tool_call>|<\|tool_call\|>|\[TOOL_CALLS\]|<\|python_tag\|>")
_QWEN = re.compile(r"<function=([^>\s]+)>")
_QWEN_ARGUMENT = re.compile(r"<parameter=([^>\s]+)>\n?(.*?)\n?(?:</parameter>|\Z)", re.DOTALL)
_GLM = re.compile(r"([\w.-]+)\s*(?:<arg_key>|\Z)")
_GLM_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)(?:</arg_value>|\Z)", re.DOTALL)
_MISTRAL = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any] | None  # None where the call can't be read


_UNREADABLE = ToolCall("", None)


def find_calls(turn: str) -> list[ToolCall]:
    """`turn` has its special tokens, since some models open a call with one. A call in its thinking is no call."""
    before, *bodies = _OPENER.split(turn.rpartition("</think>")[2])
    if bodies:
        return [call for body in bodies for call in _read(body.partition("</tool_call>")[0].strip())]
    bare = _from_json(before)  # Llama's is the whole turn, and a JSON answer must not be taken for one
    calls = bare if isinstance(bare, list) else [bare]
    is_call = all(isinstance(one, dict) and "name" in one and {"arguments", "parameters"} & set(one) for one in calls)
    return list(map(_call, calls)) if is_call else []


def _read(body: str) -> list[ToolCall]:
    if named := _QWEN.match(body):
        return [ToolCall(named[1], dict(_QWEN_ARGUMENT.findall(body)))]
    if named := _GLM.match(body):
        return [ToolCall(named[1], dict(_GLM_ARGUMENT.findall(body)))]
    if named := _MISTRAL.match(body):
        return [_call({"name": named[1], "arguments": named[2]})]
    parsed = _from_json(body)
    return list(map(_call, parsed if isinstance(parsed, list) and parsed else [parsed]))


def _call(parsed: Any) -> ToolCall:
    if not isinstance(parsed, dict) or not isinstance(parsed.get("name"), str):
        return _UNREADABLE
    arguments = parsed.get("arguments", parsed.get("parameters")) or {}
    arguments = _from_json(arguments) if isinstance(arguments, str) else arguments
    return ToolCall(parsed["name"], arguments if isinstance(arguments, dict) else None)


def _from_json(text: str) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        return from_json(text)
    return None
