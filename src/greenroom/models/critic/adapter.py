"""PEFT adapters, which are merged into their base so that the critic is an ordinary model."""

import warnings
from pathlib import Path
from typing import Any

import torch

from greenroom.errors import InputError
from greenroom.models.critic.checkpoint import Adapter, Stored, listing, read_all, refusing
from greenroom.models.critic.files import MODEL_FILES, has_file, list_tensors, read_json

_CONFIG = "adapter_config.json"
_WRAPPER = "base_model.model."
_PREFIXES = {"LORA": "lora_", "IA3": "ia3_", "LOHA": "hada_", "LOKR": "lokr_"}  # of each method's own tensors
# Whole modules are plain tensors to us, and `megatron_config` would make PEFT import a module that the file names.
_OVERRIDES = {"task_type": None, "modules_to_save": None, "megatron_config": None}


def base_of(source: str) -> str:
    """Where the full weights are: in `source`, unless that is only an adapter."""
    if not has_file(source, _CONFIG):
        return source
    if has_file(source, "config.json") and any(has_file(source, file) for file in MODEL_FILES):
        return source
    base = read_json(source, _CONFIG).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise InputError(f"{source} is an adapter with no base: set base_model_name_or_path in its {_CONFIG}")
    if not Path(base).is_dir() and (Path(source) / base).is_dir():
        base = str(Path(source) / base)
    if has_file(base, _CONFIG):
        raise InputError(f"the base of the adapter {source} is another adapter, {base}. Merge that one first.")
    if not has_file(base, "config.json"):
        raise InputError(f"{base}, the base of the adapter {source}, can't be found. Correct it in {_CONFIG}.")
    return base


def open_adapter(source: str) -> Adapter | None:
    if not has_file(source, _CONFIG):
        return None
    settings = read_json(source, _CONFIG)
    if str(settings.get("peft_type")) not in _PREFIXES:
        raise InputError(
            f"{source} is a {settings.get('peft_type')} adapter, and only {', '.join(_PREFIXES)} can be merged. "
            "Give a full model as critic.model."
        )
    for setting in ("layer_replication", "alora_invocation_tokens"):
        if settings.get(setting):
            raise InputError(f"the adapter {source} uses {setting}, so it can't be merged into its base")
    tensors = list_tensors(source, ("adapter_model.safetensors", "adapter_model.bin"))
    if base_of(source) != source and has_file(source, "pytorch_model.bin"):  # where TRL puts an adapter's value head
        tensors |= list_tensors(source, ("pytorch_model.bin",))
    return Adapter(source, settings, {key.removeprefix(_WRAPPER): tensor for key, tensor in tensors.items()})


def rehearse_adapter(adapter: Adapter, language_model: Any, backbone: Any, keep_head: bool) -> dict[str, Stored]:
    """Check that the adapter fits an empty backbone. Returns its whole tensors outside the backbone."""
    holder, inside = _place(adapter, language_model, backbone)
    with torch.device("meta"):
        _inject(adapter, holder, {key: tensor.blank() for key, tensor in inside.items()})
    own = _PREFIXES[adapter.settings["peft_type"]]
    outside = {key.replace(".base_layer.", "."): stored for key, stored in adapter.tensors.items() if key not in inside}
    for key, tensor in outside.items():
        if keep_head and own in key and tensor.shape[:1] == (1,) and ".lora_A." not in key:
            raise InputError(
                f"{adapter.name} adapts its value head ({tensor.key}) instead of saving it whole. "
                "Merge it with PEFT first, or set critic.head=reset for a fresh head."
            )
    return {key: tensor for key, tensor in outside.items() if own not in key}


def merge_adapter(adapter: Adapter, language_model: Any, backbone: Any) -> None:
    holder, inside = _place(adapter, language_model, backbone)
    wrapped = _inject(adapter, holder, read_all(inside))
    with refusing(f"the adapter {adapter.name} can't be merged"), warnings.catch_warnings(action="ignore"):
        wrapped.merge_and_unload()


def _place(adapter: Adapter, language_model: Any, backbone: Any) -> tuple[Any, dict[str, Stored]]:
    """A model around the backbone whose names are the adapter's, and the adapter's tensors for the backbone."""
    prefix = language_model.base_model_prefix
    if inside := {key: tensor for key, tensor in adapter.tensors.items() if key.startswith(f"{prefix}.")}:
        setattr(language_model, prefix, backbone)
        return language_model, inside
    parts = tuple(f"{name}." for name, _ in backbone.named_children())
    return backbone, {key: tensor for key, tensor in adapter.tensors.items() if key.startswith(parts)}


def _inject(adapter: Adapter, holder: Any, state: dict[str, torch.Tensor]) -> Any:
    import peft

    problem = f"the adapter {adapter.name} doesn't fit its base"
    with refusing(problem), warnings.catch_warnings(action="ignore"):
        config = peft.PeftConfig.from_peft_type(**_settings(adapter))
        wrapped = peft.PeftModel(holder, config)
        report = peft.set_peft_model_state_dict(wrapped, {_WRAPPER + key: tensor for key, tensor in state.items()})
    own = _PREFIXES[adapter.settings["peft_type"]]
    backbone = _WRAPPER if holder.base_model is holder else f"{_WRAPPER}{holder.base_model_prefix}."
    faults = [f"{key} is missing" for key in report.missing_keys if own in key and key.startswith(backbone)]
    faults += [f"{key} has no place in it" for key in report.unexpected_keys]
    if faults:
        raise InputError(f"{problem}: {listing(faults).replace('.default', '')}")
    return wrapped


def _settings(adapter: Adapter) -> dict[str, Any]:
    return {key: _OVERRIDES.get(key, value) for key, value in adapter.settings.items()}
