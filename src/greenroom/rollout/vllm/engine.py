"""The engine that samples on vLLM servers, and keeps their weights the actor's."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

from greenroom.errors import InputError
from greenroom.rollout.engine import Policy, Request, StopRule
from greenroom.rollout.vllm.audit import Audit
from greenroom.rollout.vllm.client import Call, Client, NotYet, ServerError
from greenroom.rollout.vllm.sampling import Sample, Sampler
from greenroom.rollout.vllm.weights import Tensors, Transfer, as_checkpoint, layers
from greenroom.world import World


@dataclass
class VllmEngine:
    client: Client
    servers: Sequence[str]
    sampler: Sampler
    stop: StopRule
    stop_options: dict[str, Any]  # as much of the rule as a server can apply
    run: int  # this many neighbouring episodes go to one server, which then has their prompt in its cache
    transfer: Transfer
    audit: Audit
    world: World
    _version: str | None = None  # the servers' label for the weights that we last sent

    def generate(
        self, requests: Sequence[Request], temperature: float, seed: int, on_done: Callable[[Request], None]
    ) -> int:
        def call(request: Request) -> Call:
            return self.sampler.call(self._server(request), request, temperature, seed, **self.stop_options)

        with self.client.started(map(call, requests)) as samples:
            for request, sample in zip(requests, samples, strict=True):  # in order, whichever comes first
                self._extend(request, sample.result())
                while not request.stopped and len(request.logprobs) < request.limit:  # it saw a stop that we don't
                    self._extend(request, *self.client.ask([call(request)]))
                on_done(request)
        self._require_our_weights(sorted({self._server(request) for request in requests}))
        return max((len(request.logprobs) for request in requests), default=0)

    def load(self, actor: Policy) -> None:
        first = self._version is None
        try:
            self._update(actor)
            self.audit.check(self.servers, actor)
        except ServerError as error:
            if first:  # nothing has run yet, so the servers are not as the config says
                raise InputError(str(error)) from error
            raise

    def close(self) -> None:
        try:
            if self.world.main:
                self.transfer.close()
        finally:
            self.client.close()

    def _server(self, request: Request) -> str:
        return self.servers[request.id // self.run % len(self.servers)]

    def _extend(self, request: Request, sample: Sample) -> None:
        for token, logprob in zip(sample.tokens, sample.logprobs, strict=True):
            request.tokens.append(token)
            request.logprobs.append(logprob)
            request.stopped = self.stop.reached(request)
            if request.stopped:
                return

    def _update(self, actor: Policy) -> None:
        def send(layer: Tensors) -> None:
            if tensors := as_checkpoint(layer, actor.network):
                self.transfer.send(tensors)

        on_main = self.world.on_main
        self._version = on_main(self._claim)
        on_main(self.transfer.begin)
        for layer in layers(actor):  # every rank takes part in gathering it
            on_main(partial(send, layer))
        on_main(self.transfer.finish)
        on_main(lambda: self.client.ask(Call(each, "/reset_prefix_cache", {}, _was_reset) for each in self.servers))

    def _claim(self) -> str:
        """Label the weights before they change, so that another run on these servers finds out in time."""
        version = f"greenroom-{uuid.uuid4().hex}"
        self.client.ask(Call(server, "/update_weight_version", {"new_version": version}) for server in self.servers)
        return version

    def _require_our_weights(self, servers: list[str]) -> None:
        """A server that has restarted answers a retry happily, from the weights that it was started with."""
        versions = self.client.ask(Call(each, "/weight_info", read=itemgetter("weight_version")) for each in servers)
        for server, version in zip(servers, versions, strict=True):
            if version != self._version:
                raise ServerError(
                    server,
                    "no longer has this run's weights: it has restarted, or another run or evaluation is using it. "
                    "The same command sends them again.",
                )


def _was_reset(answer: Any) -> None:
    if not answer["success"]:
        raise NotYet("can't clear its prefix cache, which holds the old weights' work. Stop its other clients.")
