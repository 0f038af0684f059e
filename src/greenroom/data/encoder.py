"""From a prompt to what the model reads."""

from typing import Any

from greenroom.config.data import DataConfig
from greenroom.errors import InputError
from greenroom.types import Message


class Encoder:
    def __init__(self, tokenizer: Any, config: DataConfig, tools: list[dict] | None) -> None:
        self._tokenizer, self._config, self._tools = tokenizer, config, tools or None
        self.chat = bool(tokenizer.chat_template) and config.chat is not False
        if not self.chat:
            needs = {"data.chat=true": config.chat is True, "data.chat_template_kwargs": config.chat_template_kwargs}
            if need := next((name for name, wanted in {**needs, "Using tools": tools}.items() if wanted), None):
                cause = "data.chat is false" if tokenizer.chat_template else "the model's tokenizer has none"
                raise InputError(f"{need} needs a chat template, but {cause}. Drop the setting, or use a chat model.")

    def encode(self, prompt: str | list[Message]) -> tuple[str, tuple[int, ...]]:
        """The text and its ids. Raises ValueError if the chat template refuses the prompt."""
        if self.chat:
            text = self._render(self.messages(prompt))
        else:
            text = "\n\n".join(message["content"] for message in self.messages(prompt))
        has_own_start = self.chat or (self._tokenizer.bos_token and text.startswith(self._tokenizer.bos_token))
        ids = self._tokenizer(text, add_special_tokens=not has_own_start, verbose=False)["input_ids"]
        return text, tuple(ids)

    def messages(self, prompt: str | list[Message]) -> list[Message]:
        """The prompt as a conversation, with the system prompt."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._config.system and messages[0]["role"] != "system":
            return [{"role": "system", "content": self._config.system}, *messages]
        return messages

    def _render(self, messages: list[Message]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=self._tools,
                tokenize=False,
                add_generation_prompt=True,
                **self._config.chat_template_kwargs,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the model's chat template refuses this prompt: {error}") from None
