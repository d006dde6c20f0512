"""The ways through the CPU's reduction kernels that the tests of every device do not single out."""

import math

import pytest
import torch

import seqfuse
from reduce_reference import ROUNDING, embedded, joined, mixed_tensors, random_values
from support import DTYPES, relative_error

ORDERS = [0, 1 / 32, 0.1, 0.3, 0.5, 1.5, 2.7, 3, 9, 100, 1000, -0.7, -2, -math.inf]
# Long and short runs, along rows and down columns, in one piece and in several.
LAYOUTS = [
    ((70001,), 0),
    ((37, 1001), 1),
    ((1100, 67), 0),
    ((20011, 3), 0),
    ((301, 3), 1),
    ((50, 64, 19), 1),
    ((5, 150, 7), (0, 2)),
    ((30, 41, 29), (0, 2)),
]


def exact_norm(x, order, dim=None):
    """Relative to the leading element, so that float64 holds every power."""
    x = x.double()
    if order == 0 or math.isinf(order):
        return torch.linalg.vector_norm(x, order, dim)
    lead = torch.linalg.vector_norm(x.detach(), math.copysign(math.inf, order), dim, keepdim=True)
    norm = lead * (x / lead).abs().pow(order).sum(dim, keepdim=True) ** (1 / order)
    return norm.squeeze() if dim is None else norm.squeeze(dim)


def worst_error(got, want):
    return (got.double() / want - 1).abs().max().item()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", ORDERS)
def test_norms_of_any_order(dtype, order):
    for shape, dim in LAYOUTS:
        values = random_values(shape, dtype, "cpu")
        values[values == 0] = 1
        want = exact_norm(values, order, dim)
        for x in (values, embedded(values, offset=1, steps=[2] * len(shape))):
            got = seqfuse.vector_norm(x, order, dim, dtype=torch.float64)
            assert worst_error(got, want) < ROUNDING[torch.float64]
            if want.max() < torch.finfo(torch.float32).max:
                got = seqfuse.vector_norm(x, order, dim, dtype=torch.float32)
                assert worst_error(got, want) < ROUNDING[torch.float32]


@pytest.mark.parametrize("order", ORDERS[3:])
def test_lists_of_any_order(order):
    tensors = mixed_tensors(60, "cpu", DTYPES[:3], largest=3000)
    for tensor in tensors:
        tensor[tensor == 0] = 1
    got = seqfuse.vector_norm(tensors, order)
    assert worst_error(got, exact_norm(joined(tensors), order)) < ROUNDING[got.dtype]


@pytest.mark.parametrize("order", [0.3, 0.5, 0.9, 1.1, 1.5])
@pytest.mark.parametrize("dim", [None, 0, 1])
def test_norms_and_gradients_where_ratios_underflow(order, dim):
    x = torch.randn(90, 40).sign() * torch.empty(90, 40).uniform_(-90, 70).exp2()
    wide = x.double().requires_grad_()
    got, want = seqfuse.vector_norm(x.requires_grad_(), order, dim), exact_norm(wide, order, dim)
    assert worst_error(got, want) < ROUNDING[torch.float32]
    (got,), (want,) = torch.autograd.grad(got.sum(), x), torch.autograd.grad(want.sum(), wide)
    assert worst_error(got, want) < ROUNDING[torch.float32]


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


def test_the_number_of_threads_changes_no_bit():
    x, y = torch.randn(2, 700, 700, dtype=torch.float64)
    before, results = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        norms = [seqfuse.vector_norm(x, 2.7, dim) for dim in (None, 0, 1)]
        results.append([*norms, seqfuse.vector_norm([x, y], 2.7), seqfuse.mse_loss(x, y.T)])
    torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
