"""What the machine is. Choices follow from this, never from timings or free memory, so that a seed gives one run."""

import re
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from greenroom.errors import InputError
from greenroom.models.kernels import has_onednn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(setting: str) -> torch.device:
    if setting == "auto":
        setting = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", setting):
        raise InputError(f"device={setting} is not supported. Use auto, cpu, cuda or cuda:N.")
    device = torch.device(setting)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"device={setting}, but torch finds {count} CUDA devices. Use device=auto.")
    return device


def choose_dtype(setting: str, device: torch.device) -> str:
    """Emulated bf16 is several times slower than fp32, so `auto` takes it only where it is native."""
    if setting != "auto":
        return setting
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    features = torch.cpu.get_capabilities()
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"


def choose_kernels(setting: str, device: torch.device) -> str:
    return "onednn" if setting != "torch" and device.type == "cpu" and has_onednn() else "torch"


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # a container's limit, which reads "max" where there is none
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
