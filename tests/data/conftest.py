import json

import pytest
from tiny import tiny_tokenizer

from greenroom.config.data import DataConfig
from greenroom.data import open_prompts


@pytest.fixture(scope="session")
def tokenizers():
    return {chat: tiny_tokenizer(chat) for chat in (False, True)}


@pytest.fixture
def save(tmp_path):
    """Writes bytes, text, or rows as JSON Lines, and returns the path."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


@pytest.fixture
def prompts_of(tokenizers):
    def prompts_of(source, chat_model=False, context=None, held_out=False, **settings):
        return open_prompts(source, DataConfig(**settings), tokenizers[chat_model], context, held_out=held_out)

    return prompts_of


@pytest.fixture
def read(prompts_of):
    """Every row's prompt and answer, or None for a row that is left out."""

    def read(source, **settings):
        prompts = prompts_of(source, **settings)
        return [task and (task.prompt, task.answer) for task in map(prompts.task, range(len(prompts)))]

    return read
