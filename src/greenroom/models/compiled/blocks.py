"""Memory for what the kernels write.

torch asks glibc for aligned blocks, and glibc can't give a freed one to the next request of the same size. So a pass
would leave a hole for each temporary, and write each to memory that is in no cache. numpy asks for plain blocks.
"""

import math

import numpy as np
import torch
from torch import Tensor

_LINE = 16  # floats


def block(*shape: int) -> Tensor:
    """Like `torch.empty`, in fp32."""
    count = math.prod(shape)
    numbers = np.empty(count + _LINE, np.float32)
    first = -numbers.ctypes.data // numbers.itemsize % _LINE
    return torch.from_numpy(numbers[first : first + count].reshape(shape))
