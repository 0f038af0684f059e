"""What the machine is. Choices follow from this, never from timings or free memory, so that a seed gives one run."""

import ctypes
import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from greenroom.errors import InputError
from greenroom.models.few_rows import has_compiler
from greenroom.models.kernels import has_onednn
from greenroom.world import launched_ranks, ranks_on_this_machine

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(setting: str) -> torch.device:
    if setting == "auto":
        setting = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", setting):
        raise InputError(f"device={setting} is not supported. Use auto, cpu, cuda or cuda:N.")
    device = torch.device(setting)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"device={setting}, but torch finds {count} CUDA devices. Use device=auto.")
    if device.type == "cuda" and launched_ranks() > 1:
        if device.index is not None:
            raise InputError(f"device={setting} would put every rank on one GPU. Use device=auto.")
        if (ranks := ranks_on_this_machine()) > count:
            raise InputError(f"{ranks} ranks on this machine need a GPU each, and it has {count}. Start fewer.")
    return device


def choose_dtype(setting: str, device: torch.device) -> str:
    """Emulated bf16 is several times slower than fp32, so `auto` takes it only where it is native."""
    if setting != "auto":
        return setting
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    features = torch.cpu.get_capabilities()
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"


def choose_kernels(setting: str, device: torch.device, dtype: str) -> str:
    """Where MKL uses all of the CPU's vector width, it is the faster on large products."""
    if device.type == "cuda":
        return "flash" if setting != "torch" and dtype != "fp32" and _has_flash_attention(device) else "torch"
    if setting in ("auto", "flash"):
        features = torch.cpu.get_capabilities()
        setting = "onednn" if features.get("avx512_f") and features.get("sse4a") else "torch"  # only AMD has SSE4a
    return setting if has_onednn() else "torch"


def _has_flash_attention(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def choose_decode_kernels(setting: str, device: torch.device, dtype: str) -> str:
    if setting == "torch":
        return "torch"
    if device.type == "cuda":
        return "graphs"
    if setting != "onednn" and dtype == "fp32" and has_compiler():
        return "compiled"
    return "onednn" if has_onednn() else "torch"


def keep_freed_memory(keep: bool = True) -> None:
    """Whether glibc keeps large freed blocks for later, or hands them back to the system.

    Keeping them spares every pass its page faults. While models load, it would only leave holes between their weights.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25 if keep else 2**17)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # a container's limit, which reads "max" where there is none
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
