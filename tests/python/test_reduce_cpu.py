"""The ways through the CPU's reduction kernels that the tests of every device do not single out."""

import math

import pytest
import torch

import seqfuse
from reduce_reference import ROUNDING, embedded, exact_norm, random_values, worst_error
from support import DTYPES, relative_error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [None, 0, 1])
def test_stretches_of_zeros_and_of_tiny_values(dtype, dim):
    tiny = torch.finfo(dtype).smallest_normal * 2.0**20
    for scales in ([0, tiny, -0.0], [1, 0, 0, 1, tiny, tiny, 1]):
        x = random_values((6 * len(scales), 2501), dtype, "cpu")
        x *= torch.tensor(scales, dtype=dtype).repeat_interleave(6)[:, None]
        x[:, -1] = 50 * tiny  # alone in a row of zeros
        got = seqfuse.vector_norm(x, dim=dim)
        assert worst_error(got, exact_norm(x, 2, dim)) < ROUNDING[got.dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", [1, 2, 3, math.inf, -1])
def test_the_norm_of_one_element_is_its_magnitude(dtype, order):
    x = torch.randn(7, 1, 53).to(dtype)
    got = seqfuse.vector_norm(x, order, 1, keepdim=True)
    assert torch.equal(got.double(), x.double().abs())


# A shape, and the order of the target's axes in memory.
TRANSPOSED = [
    ((300, 1100), (1, 0)),
    ((3, 77, 205), (0, 2, 1)),
    ((2, 3, 2001), (0, 2, 1)),
    ((2, 1501, 7), (0, 2, 1)),
    ((37, 5, 41), (2, 1, 0)),
    ((2, 35, 6, 150), (3, 0, 2, 1)),
]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("other", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_mse_loss_of_a_transposed_target(dtype, other, reduction):
    for shape, order in TRANSPOSED:
        target = embedded(-random_values(shape, other, "cpu"), order, 1, [1] * len(shape))
        pair = [x.requires_grad_() for x in (random_values(shape, dtype, "cpu"), target)]
        wide = [x.detach().double().requires_grad_() for x in pair]
        got = seqfuse.mse_loss(*pair, reduction=reduction)
        want = torch.nn.functional.mse_loss(*wide, reduction=reduction)
        assert relative_error(got, want) < ROUNDING[got.dtype]
        upstream = torch.rand_like(got) + (1 if reduction == "none" else 1000)
        mine = torch.autograd.grad(got, pair, upstream)
        for a, b in zip(mine, torch.autograd.grad(want, wide, upstream.double()), strict=True):
            assert relative_error(a, b) < max(ROUNDING[a.dtype], ROUNDING[got.dtype])
