from contextlib import ExitStack, closing

import pytest
from loops import loop_for
from rollout.vllm.server import Server

from greenroom.rollout.vllm import client


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(client, "PAUSES", [0] * len(client.PAUSES))


@pytest.fixture
def resources():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(llama, resources):
    return lambda model=llama, **options: resources.enter_context(closing(Server(model, **options)))


@pytest.fixture
def on_vllm(tmp_path):
    """The settings for a run on these servers."""
    return lambda *servers: {
        "output_dir": str(tmp_path / "run"),
        "rollout.engine": "vllm",
        "vllm.servers": [server.url for server in servers],
    }


@pytest.fixture
def connect(llama, on_vllm, resources):
    def connect(*servers, model=llama, settings=None):
        return resources.enter_context(closing(loop_for(model, on_vllm(*servers) | (settings or {}))))

    return connect
