"""The tokens that follow a turn. The turn's own ids stay as they were sampled, so only what comes after is rendered."""

import contextlib
import re
from typing import Any

from greenroom.data.encoder import Encoder
from greenroom.types import Message

_TURN = "@@greenroom:turn@@"  # stands for the model's words
_BREAK = "@@greenroom:break@@"  # splits the name of a special token, so that it is read as text


class Wording:
    def __init__(self, encoder: Encoder, tokenizer: Any) -> None:
        self._encoder, self._tokenizer = encoder, tokenizer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(re.escape(name) for name in special if len(name) > 1) or "(?!)")

    def ids(self, observation: list[Message], last_token: int) -> list[int]:
        """What to append to a turn that ended with `last_token`. Raises ValueError if the template refuses it."""
        observation = [{**message, "content": self._disarmed(message["content"])} for message in observation]
        if self._encoder.chat:
            text = self._after_turn(observation)
            closer = self._tokenizer.decode([last_token])
            if last_token in self._tokenizer.added_tokens_decoder and text.lstrip().startswith(closer):
                text = text.lstrip().removeprefix(closer)  # the model has closed its turn itself
        else:
            text = "\n".join(message["content"] for message in observation)
        pieces = self._tokenizer(text.split(_BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in pieces for token in piece]

    def _disarmed(self, content: str) -> str:
        """An observation may echo the model's words, which must not be able to open a turn in another's name."""
        return self._special.sub(lambda name: name[0][0] + _BREAK + name[0][1:], content)

    def _after_turn(self, observation: list[Message]) -> str:
        if all(message["role"] != "tool" for message in observation):
            return self._rendered(observation)
        with contextlib.suppress(ValueError):
            # Mistral's templates want an id of nine characters.
            numbered = [{"tool_call_id": f"call{place:05}", **one} for place, one in enumerate(observation)]
            if self._rendered([{**one, "content": _BREAK} for one in numbered]).count(_BREAK) == len(numbered):
                return self._rendered(numbered)
        # This template refuses the `tool` role, or leaves it out.
        return self._rendered([{"role": "user", "content": "\n".join(message["content"] for message in observation)}])

    def _rendered(self, observation: list[Message]) -> str:
        opening = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _TURN}]
        _, turn, after = self._encoder.render([*opening, *observation]).partition(_TURN)
        if not turn:
            raise ValueError("the model's chat template leaves out the assistant's earlier turns")
        return after
