"""The ways in which a reward function may be written, and the arguments that each is given."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from greenroom.errors import InputError
from greenroom.types import Episode

Source = Callable[[Episode, Any], Any]  # an argument's value, from an episode and the policy's tokenizer


@dataclass(frozen=True)
class Style:
    name: str
    batched: bool  # called once a step, with a list for each argument
    sources: dict[str, Source]
    on_request: tuple[str, ...] = ()  # not put into **kwargs
    answers: tuple[str, ...] = ()  # can't do without an answer column


def _completion(episode: Episode, _: Any) -> Any:
    chat = not isinstance(episode.task.prompt, str)
    return [{"role": "assistant", "content": episode.response}] if chat else episode.response


def _query(episode: Episode, tokenizer: Any) -> list[str]:
    rest = episode.tokens[len(episode.task.ids) :]
    return [episode.task.text + tokenizer.decode(rest, skip_special_tokens=False)]


def _answer(episode: Episode, _: Any) -> Any:
    return episode.task.answer


def _column(name: str, default: Any = None) -> Source:
    return lambda episode, _: default if (value := episode.task.columns.get(name)) is None else value


PLAIN = Style(
    "plain",
    batched=False,
    sources={
        "prompt": lambda episode, _: episode.task.prompt,
        "response": lambda episode, _: episode.response,
        "answer": _answer,
        "response_ids": lambda episode, _: episode.action_ids,
        "response_tokens": lambda episode, tokenizer: [tokenizer.decode([token]) for token in episode.action_ids],
    },
    on_request=("response_ids", "response_tokens"),
    answers=("answer",),
)
TRL = Style(
    "TRL",
    batched=True,
    sources={
        "prompts": PLAIN.sources["prompt"],
        "completions": _completion,
        "completion_ids": PLAIN.sources["response_ids"],
        "answer": _answer,
        "solution": lambda episode, _: episode.task.columns.get("solution", episode.task.answer),
    },
    answers=("answer", "solution"),
)
VERL = Style(
    "verl",
    batched=False,
    sources={
        "data_source": _column("data_source", ""),
        "solution_str": PLAIN.sources["response"],
        "ground_truth": _answer,
        "extra_info": _column("extra_info", {}),
    },
)
VERL_BATCHED = Style("verl batched", batched=True, sources={f"{name}s": way for name, way in VERL.sources.items()})
OPENRLHF = Style(
    "OpenRLHF",
    batched=False,
    sources={
        "queries": _query,
        "prompts": lambda episode, _: [episode.task.text],
        "labels": lambda episode, _: ["" if episode.task.answer is None else episode.task.answer],
    },
)
TRL_HOOKS = ("trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Signature:
    """What one function is to be given."""

    style: Style
    sources: dict[str, Source]
    by_position: tuple[str, ...]
    hooks: tuple[str, ...]  # those of TRL_HOOKS that it takes

    def arguments(self, episodes: list[Episode], tokenizer: Any) -> tuple[list[Any], dict[str, Any]]:
        named: dict[str, Any] = {}
        for name, source in self.sources.items():
            values = [_copied(source(episode, tokenizer)) for episode in episodes]
            named[name] = values if self.style.batched else values[0]
        if "trainer_state" in self.hooks:
            step = max((episode.steps[-1] for episode in episodes if episode.steps), default=0)
            named["trainer_state"] = SimpleNamespace(global_step=max(step - 1, 0))
        return [named.pop(name) for name in self.by_position], named


def _copied(value: Any) -> Any:
    """A function that edits its arguments must not edit the data."""
    if type(value) is list:
        return [_copied(item) for item in value]
    return {key: _copied(item) for key, item in value.items()} if type(value) is dict else value


def read_signature(
    function: Callable[..., Any], title: str, fixed: Mapping[str, Any], columns: list[str], has_answer: bool
) -> Signature:
    """Tell the style from the parameters' names, and refuse a parameter that nothing supplies."""
    try:
        signature = inspect.signature(function)
        signature.bind_partial(**fixed)
    except (TypeError, ValueError) as error:
        raise InputError(f"the reward `{title}` can't be called: {error}") from None
    everything = signature.parameters.values()
    parameters = {one.name: one for one in everything if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
    takes_any = any(one.kind is one.VAR_KEYWORD for one in everything)
    style = _style(list(parameters))
    hooks = tuple(name for name in TRL_HOOKS if style is TRL and (takes_any or name in parameters))
    offered = _offered(style, list(parameters), columns, has_answer)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in (*offered, *fixed, *hooks):
            if name in style.answers:
                raise InputError(f"the reward `{title}` needs an answer, and the data has none: set data.answer_column")
            raise InputError(
                f"the reward `{title}` has the parameter `{name}`, which no column supplies. "
                f"A {style.name} reward can ask for: {', '.join(offered)}"
            )
    # A column reaches **kwargs only in the styles whose own tools pass columns.
    unasked = [
        name for name in offered if name not in style.on_request and (style in (PLAIN, TRL) or name in style.sources)
    ]
    wanted = {*parameters, *(unasked if takes_any else ())} - {*fixed, *hooks}
    sources = {name: source for name, source in offered.items() if name in wanted}
    for name in sources.keys() & parameters.keys() - style.sources.keys():
        if name in columns and parameters[name].default is not inspect.Parameter.empty and not style.batched:
            sources[name] = _column(name, parameters[name].default)  # for a row that lacks the column
    by_position = tuple(name for name, one in parameters.items() if one.kind is one.POSITIONAL_ONLY and name in sources)
    return Signature(style, sources, by_position, hooks)


def _style(names: list[str]) -> Style:
    if "response" in names:
        return PLAIN
    if "solution_str" in names:
        return VERL
    if "solution_strs" in names:
        return VERL_BATCHED
    if "completions" in names or "completion_ids" in names:
        return TRL
    if names[:1] == ["queries"] or names[1:3] == ["prompts", "labels"]:
        return OPENRLHF
    return TRL if "prompts" in names else PLAIN


def _offered(style: Style, names: list[str], columns: list[str], has_answer: bool) -> dict[str, Source]:
    if style is OPENRLHF:  # by position, whatever the names
        return dict(zip(names, style.sources.values(), strict=False))
    own = {name: source for name, source in style.sources.items() if has_answer or name not in style.answers}
    if style is TRL and "solution" not in names:
        own.pop("solution", None)
    if style is PLAIN and "completion" in names and "response" not in names:
        own["completion"] = own["response"]  # never the column of that name, which holds someone else's words
    return own | {name: _column(name) for name in columns if name not in own}
