"""How far a weight's gradient is from fp64's: with the plain products, Winograd's, and transformers' own passes."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from workloads import MODEL, questions

from greenroom.models.compiled import library
from greenroom.models.kernels import Products
from greenroom.models.loading import load_policy, load_tokenizer
from greenroom.models.networks import Compute, PolicyNetwork
from greenroom.models.packing import Query, pack

TOKENS = 600
WINOGRAD_FROM = {"plain compiled products": 10**9, "Winograd's": 128}


def gradients(model: nn.Module) -> list[Tensor]:
    return [each.grad for each in model.parameters() if each.ndim == 2]


def stock(tokens: list[int], dtype: torch.dtype) -> list[Tensor]:
    model, ids = load_policy(MODEL).to(dtype), torch.tensor(tokens)
    model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None]).sum().backward()
    return gradients(model)


def compiled(tokens: list[int], winograd_from: int) -> list[Tensor]:
    library._FLAGS = ("-O2", "-march=native", f"-DWINOGRAD_FROM={winograd_from}")
    library.library.cache_clear()
    compute = Compute(torch.device("cpu"), torch.float32, Products("compiled"), TOKENS, compiled=True)
    network = PolicyNetwork(load_policy(MODEL), compute)
    network.use_tuned_path(True)
    [row] = pack([Query(tokens, range(len(tokens) - 1))], TOKENS)
    network.logprobs(network.features(row), torch.tensor(tokens[1:]), temperature=1)[0].sum().backward()
    return gradients(network.module)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    tokens = load_tokenizer(MODEL).encode("\n".join(questions(parser.parse_args().gsm8k)[:20]))[:TOKENS]
    exact = stock(tokens, torch.float64)

    def report(name: str, found: list[Tensor]) -> None:
        errors = torch.stack([(one - other).norm() / other.norm() for one, other in zip(found, exact, strict=True)])
        print(f"{name:<26}median {errors.median():.0e}, worst {errors.max():.0e}", flush=True)

    for name, smallest in WINOGRAD_FROM.items():
        report(name, compiled(tokens, smallest))
    report("transformers in fp32", stock(tokens, torch.float32))


if __name__ == "__main__":
    main()
