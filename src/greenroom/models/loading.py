"""Causal language models and tokenizers, from a hub id or a folder. No checkpoint's own code is ever run."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging as transformers_logging

from greenroom.errors import InputError


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back transformers' load reports and progress bars: we check what they describe, and say it once."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


@contextmanager
def _reading(what: str, name: str) -> Iterator[None]:
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise InputError(f"There is no folder {name}. Give a model's folder, or its hub id.")
    try:
        with quiet_transformers():
            yield
    except (OSError, ValueError, KeyError, SafetensorError, pickle.UnpicklingError) as error:
        cause = str(error).strip().split("\n")[0]
        raise InputError(f"Can't read the {what} of {name}; check the name and its files. {cause}") from error


def load_config(name: str) -> PreTrainedConfig:
    with _reading("config", name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_policy_config(name: str) -> PreTrainedConfig:
    config = load_config(name)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"{name} is a {config.model_type} model. Set `model` to a causal language model.")
    return config


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    with _reading("tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where the files are missing, transformers makes an empty tokenizer of the family's class.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise InputError(f"{name} has no tokenizer. Save the model's tokenizer into the same folder.")
    return tokenizer


def load_policy(name: str) -> PreTrainedModel:
    """The model in fp32 on the CPU, with dropout off."""
    with _reading("weights", name):
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, ignore_mismatched_sizes=True
        )
    if unfilled := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise InputError(
            f"{name} lacks {len(unfilled)} of its model's tensors, or has them in another shape: "
            f"{', '.join(unfilled[:5])}. Set `model` to a whole causal language model."
        )
    return model.eval()


def context_length(config: PreTrainedConfig) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length is not None and length > 0 else None


def stop_ids(name: str, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Every id that ends a response. Nothing else is taken from the model's generation config."""
    sources: list[Any] = [tokenizer, load_config(name).get_text_config()]
    with suppress(OSError), quiet_transformers():
        sources.append(GenerationConfig.from_pretrained(name))
    found = [getattr(source, "eos_token_id", None) for source in sources]
    return frozenset(each for ids in found if ids is not None for each in (ids if isinstance(ids, list) else [ids]))
