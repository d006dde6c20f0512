"""The float64 oracle of the reductions, and inputs of awkward layouts."""

import math
from functools import partial

import torch

import seqfuse
from support import relative_error

ROUNDING = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-6, torch.float64: 1e-13}


def _norms(order):
    return partial(seqfuse.vector_norm, ord=order), partial(torch.linalg.vector_norm, ord=order)


# By name: ours, and stock PyTorch's.
TUNED = {
    "l2_loss": (seqfuse.l2_loss, lambda x, **axes: torch.sum(x.square(), **axes) / 2),
    "sum": (seqfuse.sum, torch.sum),
    "mean": (seqfuse.mean, torch.mean),
    **{f"norm {order}": _norms(order) for order in (1, 2, math.inf)},
}
OPS = TUNED | {f"norm {order}": _norms(order) for order in (0, 0.5, 3, -1, -math.inf)}

# By the GPU's strategy: problems that it can take, and tuning values to force.
STRATEGIES = {
    "rows": (
        [((50003,), 0), ((70, 3), 1), ((33, 64), 1), ((33, 203), 1), ((9, 11, 208), (0, 2))],
        [{}, {"lanes": 1}, {"lanes": 8, "splits": 3}, {"lanes": 64, "splits": 2}, {"lanes": 1024}],
    ),
    "strided": (
        [
            ((5003,), 0),
            ((70, 33), 1),
            ((700, 33), 0),
            ((9000, 3), 0),
            ((90, 301), 0),
            ((900, 2), 0),
            ((39, 11, 3), (0, 2)),
            ((3, 70, 34), 1),
            ((40, 3, 5, 2), (0, 2)),
        ],
        [
            {},
            {"along": 1, "splits": 2, "lanes": 64},
            {"along": 1, "splits": 3, "lanes": 4},
            {"along": 0, "splits": 2},
            {"pairs": 1},
            {"pairs": 1, "splits": 2},
            {"pairs": 1, "along": 1, "lanes": 64},
        ],
    ),
    "thin": (
        [
            ((3001, 3), 1),
            ((2, 1500), 0),
            ((70, 19, 33), 1),
            ((32, 5), 0),
            ((5, 700, 3), (0, 2)),
            ((3, 9, 2, 41, 5), (0, 2, 4)),
        ],
        [{}],
    ),
}


def result_dtype(*dtypes):
    return torch.float64 if torch.float64 in dtypes else torch.float32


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


def random_values(shape, dtype, device):
    """Of both signs, but with a mean that keeps sums well conditioned."""
    return (torch.randn(shape, device=device) + 2).to(dtype)


def embedded(values, order=None, offset=0, gaps=None, steps=None):
    """A copy of `values` with NaN all around it, which shows any read of a neighbour.

    Its axes lie in memory in `order`, the slowest first, from `offset` elements on. An axis takes
    every `steps[axis]`-th place, and is followed by `gaps[axis]` unused ones.
    """
    strides, span = [0] * values.dim(), 1
    for axis in reversed(order or range(values.dim())):
        strides[axis] = span * (steps[axis] if steps else 1)
        span = strides[axis] * values.size(axis) + span * (gaps[axis] if gaps else 0)
    storage = values.new_full((offset + span + 16,), math.nan)
    return storage.as_strided(values.shape, strides, offset).copy_(values)


def check_reduction(name, x, dim=None, keepdim=False, backward=True):
    """Compares the result, and the gradient, with float64."""
    ours, stock = OPS[name]
    x, wide = x.detach().requires_grad_(backward), x.detach().double().requires_grad_(backward)
    got, want = ours(x, dim=dim, keepdim=keepdim), stock(wide, dim=dim, keepdim=keepdim)
    assert got.dtype == result_dtype(x.dtype)
    slack = 1 if name in TUNED else 4
    assert relative_error(got, want) < slack * ROUNDING[got.dtype]
    if backward and name != "norm 0":
        count = x.numel() / got.numel()  # keeps float16 gradients in range
        upstream = torch.randn_like(got) * {"mean": count, "norm 0.5": 1 / count}.get(name, 1)
        (got,), (want,) = (
            torch.autograd.grad(result, leaf, upstream.to(result.dtype))
            for result, leaf in ((got, x), (want, wide))
        )
        assert got.dtype == x.dtype
        assert relative_error(got, want.to(x.dtype)) < slack * ROUNDING[x.dtype]


def mixed_tensors(count, device, dtypes, largest=300):
    """Of many sizes, dtypes and alignments; some are empty, scalar, transposed or have gaps."""
    sizes = torch.randint(1, largest, (count,)).tolist()
    pool = random_values(2 * largest + 8, torch.float32, device)
    tensors = []
    for i, size in enumerate(sizes):
        x = pool.to(dtypes[i % len(dtypes)], copy=True)[i % 7 : i % 7 + 2 * size]
        special = {3: x[:0], 5: x[0], 6: x.view(2, size).t(), 8: x[::2]}
        tensors.append(special.get(i % 23, x))
    return tensors


def joined(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])
