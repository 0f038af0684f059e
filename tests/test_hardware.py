"""The kernels that each kind of CPU gets."""

import pytest
import torch
from loops import COMPILED, plan_for
from tiny import save_tiny

from greenroom.config.training import ComputeConfig
from greenroom.models.compiled import library
from greenroom.plan import hardware

CPU = torch.device("cpu")
INTEL, AMD, WIDE_AMD = {"avx512_f": True}, {"sse4a": True}, {"sse4a": True, "avx512_f": True}


@pytest.mark.parametrize(
    ("features", "gcc", "setting", "dtype", "parameters", "chosen"),
    [
        (INTEL, True, "auto", "fp32", 10**8, ("compiled", "torch", "compiled")),
        (AMD, True, "auto", "fp32", 10**8, ("compiled", "compiled", "compiled")),
        (WIDE_AMD, True, "auto", "fp32", 10**8, ("compiled", "compiled", "compiled")),
        (WIDE_AMD, False, "auto", "fp32", 10**8, ("onednn", "onednn", "onednn")),
        (AMD, False, "compiled", "fp32", 10**8, ("torch", "torch", "onednn")),
        (AMD, True, "auto", "bf16", 10**8, ("torch", "torch", "onednn")),
        (AMD, True, "auto", "fp32", 10**5, ("torch", "torch", "onednn")),
        (AMD, True, "compiled", "fp32", 10**5, ("compiled", "compiled", "compiled")),
        (INTEL, True, "onednn", "fp32", 10**8, ("onednn", "onednn", "onednn")),
        (WIDE_AMD, True, "torch", "fp32", 10**8, ("torch", "torch", "torch")),
    ],
)
def test_the_choice_of_kernels(monkeypatch, features, gcc, setting, dtype, parameters, chosen):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(hardware, "has_compiler", lambda: gcc)
    monkeypatch.setattr(hardware, "has_onednn", lambda: True)
    kernels = hardware.choose_kernels(setting, CPU, dtype, parameters)
    decoding = hardware.choose_decode_kernels(setting, CPU, dtype, parameters)
    config = ComputeConfig(kernels=kernels, decode_kernels=decoding, micro_batch_tokens=64)
    compute = hardware.settled_compute(config, CPU, dtype)
    assert (kernels, compute.products.kernel, compute.decode_kernel) == chosen


BF16 = {**WIDE_AMD, "avx512_bf16": True}


@pytest.mark.parametrize(
    ("features", "actor", "critic", "settings", "rounds"),
    [
        (BF16, "llama", "llama", {}, True),
        (BF16, "qwen3", "llama", {"dtype": "auto"}, True),
        (AMD, "llama", "llama", COMPILED, True),
        (AMD, "llama", "llama", {}, False),
        ({**INTEL, "avx512_bf16": True, "amx_bf16": True}, "llama", "llama", {}, False),
        (BF16, "gpt2", "llama", {}, False),
        (BF16, "llama", "gpt2", {}, False),
        (BF16, "llama", "llama", {"compute.forward": "stock"}, False),
        (BF16, "llama", "llama", {"compute.decode_kernels": "onednn"}, False),
    ],
)
def test_where_bf16_is_left_to_the_compiled_products(monkeypatch, tmp_path, features, actor, critic, settings, rounds):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(hardware, "has_compiler", lambda: True)
    monkeypatch.setattr(hardware, "compiler_has_bf16", lambda: True)
    monkeypatch.setattr(hardware, "_WORTH_COMPILING", 0)
    settings = {"dtype": "bf16", "critic.model": save_tiny(tmp_path / "critic", critic), **settings}
    compute = plan_for(save_tiny(tmp_path / "actor", actor), settings).compute
    assert (compute.products.rounds, compute.compiled, compute.decode_kernel == "compiled") == (rounds,) * 3
    assert (compute.dtype, compute.operand_dtype) == (torch.float32 if rounds else torch.bfloat16, torch.bfloat16)


@pytest.mark.skipif(not library.has_compiler(), reason="needs gcc on Linux")
@pytest.mark.parametrize(("flags", "rounds"), [(["-D__AVX512BF16__"], True), ([], False), (["-munknown"], False)])
def test_bf16_is_not_left_to_products_that_gcc_would_emulate(monkeypatch, flags, rounds):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: BF16)
    monkeypatch.setattr(library, "_FLAGS", flags)
    assert hardware.rounds_in_products(ComputeConfig(), CPU, 10**8) == rounds


@pytest.mark.parametrize(
    ("features", "gcc_has_bf16", "settings", "warns"),
    [
        ({**INTEL, "sse2": True}, False, {}, True),
        ({**INTEL, "sse2": True}, False, COMPILED, True),
        ({**INTEL, "sse2": True}, False, {"dtype": "auto"}, False),
        ({**BF16, "sse2": True}, False, COMPILED, True),
        ({**BF16, "sse2": True}, False, {}, False),
        ({**BF16, "sse2": True}, True, COMPILED, False),
        ({**INTEL, "sse2": True, "amx_bf16": True}, False, {}, False),
        ({"neon": True}, False, {}, False),
    ],
)
def test_emulated_bf16_is_warned_of(monkeypatch, llama, caplog, features, gcc_has_bf16, settings, warns):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(hardware, "has_compiler", lambda: True)
    monkeypatch.setattr(hardware, "compiler_has_bf16", lambda: gcc_has_bf16)
    plan_for(llama, {"dtype": "bf16", **settings})
    assert ("bf16 is emulated" in caplog.text) == warns


def test_a_gpu_has_its_own_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {**INTEL, "sse2": True})
    config = ComputeConfig(kernels="torch", decode_kernels="torch", micro_batch_tokens=64)
    assert not hardware.emulates_bf16(hardware.settled_compute(config, torch.device("cuda"), "bf16"))


@pytest.mark.parametrize(("family", "dtype"), [("llama", "fp16"), ("gpt2", "bf16")])
def test_compiled_kernels_that_were_asked_for_are_not_dropped_in_silence(family, dtype, tmp_path, caplog):
    assert not plan_for(save_tiny(tmp_path, family), {**COMPILED, "dtype": dtype}).compute.compiled
    assert "compiled kernels are not used" in caplog.text
