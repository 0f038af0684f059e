"""Time PPO steps on a random model of Qwen2.5-1.5B's shape, with each CUDA path on and off. Nothing is downloaded."""

import argparse
import logging
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from typing import Any

import torch
from drive_greenroom import PHASES, free_reward
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer
from workloads import KL_COEF, LEARNING_RATE

from greenroom.build import build
from greenroom.config import load_config
from greenroom.errors import InputError
from greenroom.models.loading import quiet_transformers
from greenroom.plan import make_plan
from greenroom.plan.hardware import choose_device

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
SIZES = {"1.5b": (1536, 8960, 28, 12, 151_936), "tiny": (32, 64, 2, 4, 300)}
VARIANTS = {"auto": [], "no graphs": ["compute.decode_kernels=torch"], "no flash": ["compute.kernels=torch"]}
PROMPT_TOKENS = 128


def save_model(folder: str, size: str) -> None:
    """Its tokenizer knows only bytes, so a letter is a token. An end is so unlikely that responses run to their cap."""
    vocabulary = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[])
    shape = dict(zip(_FIELDS, SIZES[size], strict=True))
    config = Qwen2Config(**shape, num_key_value_heads=2, tie_word_embeddings=True)
    torch.manual_seed(0)
    with quiet_transformers():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure(model: str, device: str, changes: list[str]) -> dict[str, Any]:
    settings = {
        "model": model,
        "device": device,
        "steps": 4,
        "scoring": {"workers": 0},
        "rollout": {"prompts": 8, "samples": 8, "max_new_tokens": 512},
        "actor": {"lr": LEARNING_RATE, "kl_coef": KL_COEF, "kl_mode": "reward"},
        "critic": {"lr": LEARNING_RATE},
    }
    config, draw = load_config(settings, changes), random.Random(0)
    prompts = ["".join(draw.choices("abcdefghij", k=PROMPT_TOKENS)) for _ in range(256)]
    logging.getLogger("greenroom.models.critic").setLevel(logging.ERROR)  # a fresh value head is no news here
    plan = make_plan(config, free_reward, prompts)
    with closing(build(plan)) as loop:
        steps = [loop.step(step).metrics for step in range(1, config.steps + 1)]
    timed = steps[1:] or steps  # the first sets up the optimizers and the libraries
    compute = loop.actor.network.compute

    def mean(name: str) -> float:
        return sum(metrics[name] for metrics in timed) / len(timed)

    return {
        "dtype": plan.config.dtype,
        "flash": compute.varlen,
        "graphs": compute.graphs,
        "offload": plan.config.offload,
        "tokens/s": round(mean("tokens/sampled") / mean("time/step")),
        **{f"{phase} s": f"{mean(f'time/{phase}'):.2f}" for phase in PHASES},
        "peak GiB": f"{max(metrics['memory/peak_gib'] for metrics in steps):.1f}",
        "planned GiB": f"{plan.memory_gib:.1f}",
        "logprob gap": f"{max(metrics.get('actor/logprob_gap', 0) for metrics in steps):.1e}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", choices=SIZES, default="1.5b")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="changes to the workload's config")
    asked = parser.parse_args()
    try:
        device = choose_device(asked.device)
    except InputError as error:
        parser.error(str(error))
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}\n")
    # A process for each variant, so that none inherits another's memory.
    with (
        tempfile.TemporaryDirectory() as model,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        save_model(model, asked.size)
        for index, (name, changes) in enumerate(VARIANTS.items()):
            row = {"variant": name, **pool.submit(measure, model, str(device), [*asked.set, *changes]).result()}
            for cells in [row.values()] if index else [row, ["---"] * len(row), row.values()]:
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
