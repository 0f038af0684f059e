"""Copies between the host and a device that don't wait for the work queued on it."""

from typing import Any

import torch
from torch import Tensor


def upload(numbers: object, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(numbers, dtype=torch.long)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class Download:
    """Tensors on their way to the host. Reading them waits only for the work that made them."""

    def __init__(self, *tensors: Tensor) -> None:
        device = tensors[0].device
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def lists(self) -> list[list[Any]]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return [copy.tolist() for copy in self._copies]
