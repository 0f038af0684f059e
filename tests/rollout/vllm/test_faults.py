import pickle

import pytest
import torch
from loops import run
from rollout.vllm.server import GENERATE, HANG_UP, SILENCE, refusal
from tiny import save_tiny

from greenroom.config import Config
from greenroom.errors import InputError, RunError
from greenroom.rollout.engine import Request
from greenroom.rollout.vllm import client

RESET, RELOAD = "/reset_prefix_cache", "/collective_rpc"
TRIES = len(client.PAUSES) + 1
QUICK = {"rollout.max_new_tokens": 4, "advantage.estimator": "grpo"}


def answer(tokens, logprobs, reason="stop"):
    content = [{"logprob": each} for each in logprobs]
    return 200, {"choices": [{"token_ids": tokens, "logprobs": {"content": content}, "finish_reason": reason}]}


def one_response(loop, prompt=(10, 11)):
    request = Request(0, list(prompt), len(prompt), 4)
    loop.engine.generate([request], 1.0, 0, lambda request: None)
    return request.tokens


def test_passing_faults_are_retried_to_the_same_result_and_lasting_ones_are_not(serve, connect):
    server = serve()
    loop = connect(server, settings=QUICK)
    expected = one_response(loop)
    for fault, message in [
        (HANG_UP, "can't be reached"),
        (refusal(503, "paused"), "status 503: paused"),
        (answer([10], [-1.0], "abort"), "ending responses early"),
    ]:
        server.faults[GENERATE] = [fault] * (TRIES - 1)
        assert one_response(loop) == expected
        server.faults[GENERATE] = [fault] * (TRIES + 1)
        with pytest.raises(RunError, match=message):
            one_response(loop)
        assert len(server.faults[GENERATE]) == 1


def test_refusals_and_nonsense_end_the_run_at_once_with_their_cause(serve, connect):
    server = serve()
    loop = connect(server, settings=QUICK)
    for fault, message in [
        (refusal(500, "EngineCore died"), "EngineCore died"),
        (refusal(403, "disabled"), "--enable-scale-out"),
        ((401, {"error": "Unauthorized"}), "--api-key"),
        ((200, b"<html>" * 10_000), "doesn't use"),
        ((200, b"\xff"), "doesn't use"),
        ((200, b""), "doesn't use"),
        ((200, {"choices": []}), "doesn't use"),
        (answer([], []), "doesn't use"),
        (answer([10, 11], [-1.0]), "doesn't use"),
        (answer([10], [None]), "doesn't use"),
        (answer([10] * 5, [-1.0] * 5), "doesn't use"),
        (answer([10], [-9999.0]), "not finite"),
        (answer([10**6], [-1.0]), "the run's `model`"),
    ]:
        server.faults[GENERATE] = [fault]
        with pytest.raises(RunError, match=message) as caught:
            one_response(loop)
        told = str(pickle.loads(pickle.dumps(caught.value)))  # as another rank gets it
        assert told == str(caught.value) and server.url in told and len(told) < 700


def test_a_silent_server_times_out(serve, resources):
    server, impatient = serve(), client.Client(timeout=0.05)
    resources.callback(impatient.close)
    server.faults["/weight_info"] = [SILENCE]
    with pytest.raises(RunError, match=r"raise vllm\.timeout"):
        impatient.ask([client.Call(server.url, "/weight_info")])


def test_an_interrupted_window_does_not_wait_for_its_open_requests(serve, connect):
    def interrupt(request):
        raise KeyboardInterrupt

    servers = serve(), serve()
    loop = connect(*servers, settings=QUICK)
    servers[1].faults[GENERATE] = [SILENCE]
    with pytest.raises(KeyboardInterrupt):
        loop.engine.generate([Request(index, [10], 1, 2) for index in (0, 2)], 1.0, 0, interrupt)
    loop.close()


@pytest.mark.parametrize(
    ("options", "faults", "message"),
    [
        ({"raw_logprobs": True}, {}, "before the temperature.*processed_logprobs"),
        ({"forced_top_k": 20}, {}, "--generation-config vllm"),
        ({"max_model_len": 22}, {}, "--max-model-len of 24"),
        ({}, {"/update_weight_version": [(404, {"detail": "Not Found"})]}, "VLLM_SERVER_DEV_MODE=1"),
        ({}, {RELOAD: [refusal(500, "Cannot find any model weights")]}, "able to read"),
        ({}, {RESET: [(200, {"success": False})] * TRIES}, "prefix cache"),
    ],
)
def test_a_misconfigured_server_is_refused_before_the_first_step(options, faults, message, serve, connect, tmp_path):
    good, bad = serve(), serve(**options)
    bad.faults = faults
    with pytest.raises(InputError, match=f"{bad.url} .*{message}"):
        connect(good, bad, settings=QUICK | {"rollout.temperature": 0.95})
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("key", ["rollout.temperature", "eval.temperature"])
def test_a_temperature_that_vllm_refuses_stops_the_run_before_the_first_step(serve, connect, key):
    with pytest.raises(InputError, match=key):
        connect(serve(), settings=QUICK | {key: 2.5})


def test_another_model_of_the_same_shapes_is_refused(serve, connect, tmp_path):
    server = serve(save_tiny(tmp_path / "other", hidden_act="sigmoid"))
    with pytest.raises(InputError, match=r"differs from the actor.*the run's `model`"):
        connect(server)


@pytest.mark.parametrize("spoil", [lambda weight: weight[1:], lambda weight: weight * torch.nan], ids=["shape", "NaN"])
def test_a_fault_that_outlasts_its_run_asks_for_a_restart(spoil, serve, connect, monkeypatch):
    server = serve()
    loop = connect(server, settings=QUICK)
    send = loop.engine.transfer.send
    monkeypatch.setattr(loop.engine.transfer, "send", lambda sent: send({name: spoil(sent[name]) for name in sent}))
    with pytest.raises(RunError, match="Restart it"):
        run(loop, 1)
    with pytest.raises(InputError, match="Restart it"):
        connect(server, settings=QUICK)
    server.restart()
    run(connect(server, settings=QUICK), 1)


def test_a_server_that_only_says_it_updated_is_caught_even_below_the_limit(serve, connect):
    server = serve()
    loop = connect(server, settings=QUICK | {"vllm.max_logprob_gap": 100})
    server.faults[RELOAD] = [(200, {"results": [None]})]
    with pytest.raises(RunError, match="is stale"):
        run(loop, 1)


def test_a_server_that_only_says_it_reset_its_cache_is_caught_above_the_limit(serve, connect):
    server = serve()
    loop = connect(server, settings=QUICK | {"vllm.max_logprob_gap": 1e-4})
    run(loop, 1)
    server.faults[RESET] = [(200, {"success": True})]
    with pytest.raises(RunError, match="differs from the actor"):
        loop.step(2)


def test_an_actor_that_did_not_move_and_a_reset_that_takes_two_tries_are_fine(serve, connect):
    server = serve()
    loop = connect(server, settings=QUICK | {"actor.lr": 0})
    server.faults[RESET] = [(200, {"success": False})]
    run(loop, 2)
    assert len(server.bodies(RESET)) == 4


def test_a_server_that_restarted_or_was_taken_over_is_caught(serve, connect):
    server = serve()
    for disturb in (server.restart, lambda: connect(server, settings=QUICK)):
        loop = connect(server, settings=QUICK)
        disturb()
        with pytest.raises(RunError, match="no longer has this run's weights"):
            one_response(loop)


def test_transfers_that_cannot_work_name_their_key(serve, connect, tmp_path):
    server = serve()
    with pytest.raises(InputError, match=r"vllm\.transfer=file"):
        connect(server, settings={"vllm.transfer": "nccl"})
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match=r"Set vllm\.folder"):
        connect(server, settings={"vllm.folder": str(tmp_path / "file")})


@pytest.mark.parametrize(
    ("vllm", "message"),
    [
        ({}, "set vllm.servers"),
        *(({"servers": each}, "http://HOST:PORT") for each in ("host:8000", "http://", "http://h:x", "http://[", "")),
        ({"servers": "http://user:secret@host"}, "http://HOST:PORT"),
        ({"servers": ["http://host", "http://host/v1/"]}, "once"),
        ({"servers": "http://host", "folder": "here"}, "absolute"),
    ],
)
def test_settings_are_checked_without_asking_any_server(vllm, message):
    with pytest.raises(InputError, match=message):
        Config(model="m", rollout={"engine": "vllm"}, vllm=vllm)
