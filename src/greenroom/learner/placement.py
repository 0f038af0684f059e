"""Which role's tensors are on the accelerator."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor


class Resident(Protocol):
    name: str

    def tensors(self) -> Iterable[Tensor]: ...


class Stage:
    """With `offload`, one role is on stage and the others wait in host memory. Without it, all stay on.

    A role calls `bring` before it works and leaves only when another needs the room, so its epochs cost no moves.
    """

    def __init__(self, device: torch.device, offload: bool) -> None:
        self.device, self._offload = device, offload
        self._present: set[Resident] = set()
        self._homes: dict[Tensor, Tensor] = {}  # host memory, pinned once and used for every later move
        self.moves: list[tuple[str, str]] = []  # this step's, in order: (role, "on" or "off")

    def bring(self, role: Resident) -> None:
        if role in self._present:
            return
        arriving = dict.fromkeys(role.tensors())
        if self._offload and self._present:
            leaving = self._present.pop()
            for tensor in leaving.tensors():
                if tensor in arriving:  # a base that two adapters share stays where it is
                    del arriving[tensor]
                else:
                    self._send_home(tensor)
            self.moves.append((leaving.name, "off"))
        for tensor in arriving:
            tensor.data = tensor.data.to(self.device, non_blocking=True, copy=self._offload)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # a checkpoint may read the host copies next
        self._present.add(role)
        self.moves.append((role.name, "on"))

    def _send_home(self, tensor: Tensor) -> None:
        if tensor not in self._homes:
            self._homes[tensor] = torch.empty_like(tensor, device="cpu", pin_memory=self.device.type == "cuda")
        tensor.data = self._homes[tensor].copy_(tensor.data, non_blocking=True)
