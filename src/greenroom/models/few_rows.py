"""Builds and calls `few_rows.c`. That takes about a second, and Greenroom works without it."""

import ctypes
import logging
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

log = logging.getLogger(__name__)

SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fPIC")


def has_compiler() -> bool:
    return sys.platform == "linux" and shutil.which("gcc") is not None


@cache
def library() -> ctypes.CDLL | None:
    try:
        return compile_library(*_FLAGS)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("Sampling is slower than it could be, as its kernel did not compile: %s", error)
        return None


def compile_library(*flags: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        # Linked with no OpenMP library, so that it takes torch's: two pools of threads would fight for the cores.
        for command in ([*flags, "-c", str(SOURCE), "-o", "kernel.o"], ["-shared", "kernel.o", "-o", "kernel.so"]):
            subprocess.run(["gcc", *command], cwd=folder, check=True, capture_output=True, timeout=60)
        built = ctypes.CDLL(str(Path(folder) / "kernel.so"))
    built.linear.argtypes, built.linear.restype = [ctypes.c_void_p] * 4 + [ctypes.c_ssize_t] * 3, None
    return built


class PackedLinear:
    """A linear layer with no gradient, holding its own copy of the weight in the kernel's layout."""

    def __init__(self, built: ctypes.CDLL, weight: Tensor, bias: Tensor | None) -> None:
        panel = ctypes.c_int.in_dll(built, "panel_width").value
        self._kernel, (self._outputs, self._depth) = built.linear, weight.shape
        spare = -self._outputs % panel
        self._width = self._outputs + spare
        padded = pad(weight, (0, 0, 0, spare)) if spare else weight
        self._panels = padded.float().unflatten(0, (-1, panel)).mT.contiguous()
        self._bias = torch.zeros(self._width, dtype=torch.float32)
        if bias is not None:
            self._bias[: self._outputs] = bias
        self._addresses = self._panels.data_ptr(), self._bias.data_ptr()

    def __call__(self, inputs: Tensor) -> Tensor:
        *rows, depth = inputs.shape
        if depth != self._depth or inputs.dtype is not torch.float32 or not inputs.is_cpu:
            raise ValueError(f"expected fp32 rows of {self._depth} on the CPU, got {inputs.type()} {inputs.shape}")
        inputs, out = inputs.contiguous(), inputs.new_empty((*rows, self._width))
        if count := inputs.numel() // depth:
            self._kernel(inputs.data_ptr(), *self._addresses, out.data_ptr(), count, depth, self._width)
        return out if self._width == self._outputs else out[..., : self._outputs].contiguous()
