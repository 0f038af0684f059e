"""Real, tiny, random models and a tokenizer for them, so that no test needs a download."""

import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}:{{ message.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
ALPHABET = string.ascii_lowercase + string.digits + " \n.,:?+-=#"

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
FAMILIES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "scale_attn_by_inverse_layer_idx": True},
    "llama": {**_SIZES, "attention_dropout": 0.1},
    "qwen2": {**_SIZES, "tie_word_embeddings": True},
    "qwen3": {**_SIZES, "head_dim": 16},
    "mistral": {**_SIZES, "sliding_window": 5},
    "gemma2": {
        **_SIZES,
        "head_dim": 8,
        "sliding_window": 5,
        "query_pre_attn_scalar": 8,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
    },
    "mixtral": {**_SIZES, "num_local_experts": 4, "num_experts_per_tok": 2},
    "cohere": {**_SIZES, "logit_scale": 0.5},
    "granite": {**_SIZES, "logits_scaling": 2.0},
    "lfm2": {**_SIZES, "layer_types": ["conv", "full_attention"]},  # a hybrid: convolution, then attention
}


def tiny_tokenizer(chat=False, alphabet=ALPHABET):
    """One token per character, and one merge: "a" then "b" would be encoded as "ab"."""
    vocab = {token: index for index, token in enumerate(["<pad>", "<eos>", "<turn>", "<unk>", *alphabet, "ab"])}
    backend = Tokenizer(models.BPE(vocab, merges=[("a", "b")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(["<turn>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return tokenizer


def tiny_config(family="llama", **changes):
    ids = {"vocab_size": len(tiny_tokenizer()), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return AutoConfig.for_model(family, **{**ids, "initializer_range": 0.1, **FAMILIES[family], **changes})


def tiny_model(family="llama", seed=0, kind=AutoModelForCausalLM, **changes):
    torch.manual_seed(seed)
    return kind.from_config(tiny_config(family, **changes)).eval()


def save_tiny(folder: Path, family="llama", chat=False, **options) -> str:
    """Save a tiny model with its tokenizer, and return the folder as a config would name it."""
    tiny_model(family, **options).save_pretrained(folder)
    tiny_tokenizer(chat).save_pretrained(folder)
    return str(folder)
