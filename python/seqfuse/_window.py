"""What the convolutions and the poolings share."""

from collections.abc import Sequence

import torch
from torch import Tensor

Size = int | Sequence[int]


def as_list(size: Size) -> Sequence[int]:
    """The operators take one integer for all dimensions, or one for each, but always in a list."""
    return [size] if isinstance(size, int) or not isinstance(size, Sequence) else size


def suits_kernels(input: object) -> bool:
    """The modules leave the rest to their stock base class, so that `convert` breaks no model:
    integer, complex and quantised tensors, other devices and layouts, and `torch.fx`'s proxies."""
    return (
        isinstance(input, Tensor)
        and input.is_floating_point()
        and (input.is_cuda or input.is_cpu)
        and input.layout == torch.strided
    )
