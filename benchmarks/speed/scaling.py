"""How time and memory grow: with 10 times the episodes, and with responses of 16,384 tokens on a tiny model."""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from compare import drive
from drive_greenroom import config_for, measure
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from workloads import WORKLOADS

from greenroom.config import load_config

LONG = 16_384


def more_episodes(gsm8k: Path, workload: str) -> None:
    prompts = WORKLOADS[workload].prompts
    # The optimizers' state is made in the first step, so it takes two to reach the peak.
    few = drive(sys.executable, "drive_greenroom.py", gsm8k, workload, "--steps", 2)
    many = drive(
        sys.executable, "drive_greenroom.py", gsm8k, workload, "--steps", 2, "--set", f"rollout.prompts={10 * prompts}"
    )
    for name, result in [(f"{prompts} prompts", few), (f"{10 * prompts} prompts", many)]:
        print(f"{workload}, {name}: {1000 / result['rate']:.1f} ms a token, {result['peak_gib']:.2f} GiB", flush=True)
    print(f"The cache's budget is {many['cache_gib']} GiB.")


def long_responses() -> dict[str, Any]:
    words = {str(number): number for number in range(256)}
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    # With no stop token, every response runs to the limit.
    model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=256, max_position_embeddings=2 * LONG, eos_token_id=None))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words, "0"))).save_pretrained(folder)
        rollout = {"prompts": 1, "samples": 2, "max_new_tokens": LONG}
        return measure(load_config(config_for("short", 1, "fp32") | {"model": folder, "rollout": rollout}), ["1"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--workloads", nargs="*", choices=["reasoning", "short"], default=["short"])
    asked = parser.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        long = fresh.submit(long_responses).result()
    print(f"Long responses: {long['tokens']} tokens in {long['seconds']:.0f} s, {long['peak_gib']:.2f} GiB", flush=True)
    for workload in asked.workloads:
        more_episodes(asked.gsm8k, workload)


if __name__ == "__main__":
    main()
