"""Checks that the servers sample from the actor, by comparing log-probs on a few prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from greenroom.rollout.engine import Policy, Request
from greenroom.rollout.vllm.client import Client, ServerError
from greenroom.rollout.vllm.sampling import Sample, Sampler
from greenroom.world import World

_ROUNDING = 1e-3  # of a log-prob in fp32, generously
_STALE_GROWTH = 3


@dataclass
class Audit:
    client: Client
    sampler: Sampler
    probes: Sequence[Request]  # the same every time, and so are their seeds
    temperature: float
    max_gap: float
    world: World
    # Each server's latest samples, with the gap that they had when they first came.
    _seen: dict[str, tuple[list[Sample], float]] = field(default_factory=dict)

    def check(self, servers: Sequence[str], actor: Policy) -> None:
        """Every rank takes part, and all raise what is found."""
        drawn = self.world.on_main(lambda: self._draw(servers))
        if not self._seen and self.temperature != 1:
            self.world.on_main(lambda: self._require_processed(servers))
        for server, samples in drawn.items():
            pairs = zip(self.probes, samples, strict=True)
            ours = actor.score([(probe.tokens + sample.tokens, len(probe.tokens)) for probe, sample in pairs])
            own = (logprob for each in ours for logprob in each)
            self._judge(server, samples, [a - b for a, b in zip(_logprobs(samples), own, strict=True)])

    def _draw(self, servers: Sequence[str], **options: Any) -> dict[str, list[Sample]]:
        calls = [(server, probe) for server in servers for probe in self.probes]
        samples = iter(self.client.ask(self.sampler.call(*each, self.temperature, 0, **options) for each in calls))
        return {server: [next(samples) for _ in self.probes] for server in servers}

    def _require_processed(self, servers: Sequence[str]) -> None:
        """With one token to choose from, its log-prob is 0, unless the server reports those from before sampling."""
        for server, samples in self._draw(servers, top_k=1).items():
            if median(_logprobs(samples)) < -_ROUNDING:  # not the least, since tokens can tie
                fix = "Start it with --logprobs-mode processed_logprobs."
                raise ServerError(server, f"reports log-probs from before the temperature. {fix}")

    def _judge(self, server: str, samples: list[Sample], excess: list[float]) -> None:
        """`excess` is, for each token, the server's log-prob less the actor's."""
        gap = fmean(map(abs, excess))
        before, first_gap = self._seen.get(server, (None, gap))
        if samples != before:
            self._seen[server] = samples, gap
        elif gap > min(_STALE_GROWTH * first_gap + _ROUNDING, self.max_gap):
            raise ServerError(
                server,
                f"is stale: it samples exactly as it did before the update, and the actor has moved {gap:.3g} from it "
                "in log-prob. See its log for weights that it did not load, and name each server itself, not a router.",
            )
        if gap <= self.max_gap:
            return
        if min(excess) > -gap / 10:
            cause = "It favours every token that it samples, as top-k does: start it with --generation-config vllm."
        else:
            cause = (
                "Start it with the run's `model` and --logprobs-mode processed_logprobs, and see its log for weights "
                "that it did not load. If it is quantized on purpose, raise vllm.max_logprob_gap."
            )
        raise ServerError(server, f"differs from the actor by {gap:.3g} in log-prob, above {self.max_gap:g}. {cause}")


def _logprobs(samples: list[Sample]) -> list[float]:
    return [logprob for sample in samples for logprob in sample.logprobs]
