"""The embedded engine: it samples in this process, with transformers' own model classes."""

import math
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from greenroom.errors import RunError
from greenroom.models.decoders import Decoder, decoding
from greenroom.models.networks import PolicyNetwork
from greenroom.rollout.engine import Policy, Request, StopRule
from greenroom.rollout.sampling import sample


class EmbeddedEngine:
    """Samples from the very network that is being trained, or from a copy of it that `load` keeps current."""

    def __init__(self, policy: PolicyNetwork, stop: StopRule, cache_tokens: int) -> None:
        self._policy, self._stop, self._cache_tokens = policy, stop, cache_tokens

    @torch.no_grad()
    def load(self, actor: Policy) -> None:
        if actor.network is not self._policy:
            ours = self._policy.module.state_dict()
            for name, tensor in actor.weights():
                ours[name].copy_(tensor)

    def close(self) -> None:
        pass

    def generate(
        self, requests: Sequence[Request], temperature: float, seed: int, on_done: Callable[[Request], None]
    ) -> int:
        if not requests:
            return 0
        capacity = max(len(request.tokens) + request.limit for request in requests)
        slots = max(min(len(requests), self._cache_tokens // capacity), 1)
        waiting, live, passes = deque(requests), list[Request](), 0
        with decoding(self._policy, slots, capacity) as decoder:
            while waiting or live:
                logits = [decoder.extend([request.tokens[-1] for request in live])] if live else []
                free = slots - len(live)
                # A prefill holds up every live row, so it waits until it is worth that.
                if waiting and free >= min(len(waiting), math.ceil(slots / 4)):
                    admitted = [waiting.popleft() for _ in range(min(free, len(waiting)))]
                    logits.append(decoder.admit([request.tokens for request in admitted]))
                    live += admitted
                passes += len(logits)
                self._take_tokens(live, torch.cat(logits) if len(logits) > 1 else logits[0], temperature, seed)
                live = _drop_done(live, decoder, on_done)
        return passes

    def _take_tokens(self, live: list[Request], logits: Tensor, temperature: float, seed: int) -> None:
        tokens, logprobs = sample(logits, temperature, seed, [(request.id, len(request.tokens)) for request in live])
        for request, token, logprob in zip(live, tokens.tolist(), logprobs.tolist(), strict=True):
            if not math.isfinite(logprob):
                raise RunError("The actor's logits are not finite. Lower actor.lr, or set dtype to bf16 or fp32.")
            request.tokens.append(token)
            request.logprobs.append(logprob)
            request.stopped = self._stop.reached(request)


def _drop_done(live: list[Request], decoder: Decoder, on_done: Callable[[Request], None]) -> list[Request]:
    """The last rows fill the gaps, so that few of the cache's slots have to move."""
    slots = list(range(len(live)))
    for slot in reversed(range(len(live))):
        if live[slot].stopped or len(live[slot].logprobs) == live[slot].limit:
            on_done(live[slot])
            slots[slot] = slots[-1]
            slots.pop()
    if len(slots) < len(live):
        decoder.keep(slots)
    return [live[slot] for slot in slots]
