"""Operators in terms of others, where PyTorch's own decomposition is missing, or is slow to import,
or would cost the kernels an exchange."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

aten = torch.ops.aten

# Every random operator becomes one of these, on an empty tensor.
RANDOM_FILLS = (
    aten.bernoulli_.float,
    aten.uniform_.default,
    aten.normal_.default,
    aten.exponential_.default,
)


def fill_value(name: str, args: tuple[Any, ...]) -> Any:
    """The number that an operator fills its result with, if that is all it does."""
    kind = name.removeprefix("new_").removesuffix("_like")
    if kind in ("full", "fill", "scalar_tensor") and not isinstance(args[-1], Tensor):
        return args[-1]
    return {"empty": 0, "empty_strided": 0, "zeros": 0, "zero": 0, "ones": 1}.get(kind)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    product = left.mm(right) if alpha == 1 else alpha * left.mm(right)
    return product if beta == 0 else product.add(bias, alpha=beta)


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    variance = aten.var.correction(x, dim, correction=correction, keepdim=keepdim)
    return variance, aten.mean.dim(x, dim, keepdim)


def _layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    variance, mean = _var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    result = (x - mean) * scale
    result = result if weight is None else result * weight
    return _as(x, result if bias is None else result + bias), mean, scale


def _rms_norm(x: Tensor, shape: Any, weight: Any, eps: float | None) -> Any:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    scale = (aten.mean.dim(x * x, list(range(-len(shape), 0)), True) + eps).rsqrt()
    return _as(x, x * scale if weight is None else x * scale * weight), scale


def _vector_norm(x: Tensor, order: float = 2, dim: Any = None, keep: bool = False, **_: Any) -> Any:
    if order <= 0 or math.isinf(order):
        return aten.amax(x.abs(), dim or [], keep) if order > 0 else aten.prod(x)
    total = aten.sum.dim_IntList(x * x if order == 2 else x.abs().pow(order), dim, keep)
    is_zero = total.eq(0)  # where the gradient is 0
    return total.masked_fill(is_zero, 1).pow(1 / order).masked_fill(is_zero, 0)


def _std(x: Tensor, dim: Any = None, **options: Any) -> Any:
    variance = aten.var.correction(x, dim, **options)
    is_zero = variance.eq(0)
    return variance.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _log_sigmoid(x: Tensor) -> Any:
    return torch.minimum(x, torch.zeros_like(x)) - x.abs().neg().exp().log1p(), x.new_empty(0)


def _centred(x: Tensor, dim: int, to_float: bool) -> Any:
    x = aten._to_copy(x, dtype=torch.float32) if to_float else x
    return x - aten.amax(aten.detach(x), [dim], True)


def _softmax(x: Tensor, dim: int, to_float: bool) -> Any:
    weights = _centred(x, dim, to_float).exp()
    return weights / weights.sum(dim, True)


def _log_softmax(x: Tensor, dim: int, to_float: bool) -> Any:
    x = _centred(x, dim, to_float)
    return x - x.exp().sum(dim, True).log()


def _as(example: Tensor, value: Tensor) -> Any:
    return aten._to_copy(value, dtype=example.dtype)


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    p = 0 if train is False else p
    mask = torch.empty_like(x).bernoulli_(1 - p)
    return x * mask * (0 if p == 1 else 1 / (1 - p)), mask.ne(0)


def _bernoulli(p: Tensor, **generator: Any) -> Any:
    dtype = torch.promote_types(p.dtype, torch.float32)
    return _as(p, torch.empty_like(p, dtype=dtype).uniform_(**generator).lt(p))


def _draw(empty: Callable[..., Tensor], fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def draw(like: Any, generator: Any = None, **options: Any) -> Tensor:
        return fill(empty(like, **options), generator=generator)

    return draw


COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: _addmm,
    aten.copy.default: lambda x, source, *_: _as(x, source.expand(x.shape)),
    aten.var_mean.correction: _var_mean,
    aten.std.correction: _std,
    aten.native_layer_norm.default: _layer_norm,
    aten._fused_rms_norm.default: _rms_norm,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.log_sigmoid_forward.default: _log_sigmoid,
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _log_softmax,
    aten.native_dropout.default: _dropout,
    aten.bernoulli.default: _bernoulli,
    aten.bernoulli.p: lambda x, p, **options: torch.empty_like(x).bernoulli_(p, **options),
    aten.rand.default: _draw(torch.empty, Tensor.uniform_),
    aten.rand.generator: _draw(torch.empty, Tensor.uniform_),
    aten.randn.default: _draw(torch.empty, Tensor.normal_),
    aten.randn.generator: _draw(torch.empty, Tensor.normal_),
    aten.rand_like.default: _draw(torch.empty_like, Tensor.uniform_),
    aten.randn_like.default: _draw(torch.empty_like, Tensor.normal_),
}


def _sums(
    x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    bias = b_hh if b_ih is None else b_ih if b_hh is None else b_ih + b_hh
    return linear(x, w_ih, bias) + linear(h, w_hh)


def _lstm_cell(x: Tensor, state: Any, *weights: Any) -> Any:
    i, f, g, o = _sums(x, state[0], *weights).chunk(4, 1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(
    x: Tensor, h: Tensor, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> Any:
    x_r, x_z, x_n = linear(x, w_ih, b_ih).chunk(3, 1)
    h_r, h_z, h_n = linear(h, w_hh, b_hh).chunk(3, 1)
    n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return n + (x_z + h_z).sigmoid() * (h - n)


def _einsum(*args: Any) -> Any:
    equation = args[0].replace(" ", "") if isinstance(args[0], str) else ""
    form = re.fullmatch(r"(\w|\.{3})(\w),(\w\w)->\1(\w)", equation)
    if form and len(args) == 3 and len({*form.group(1, 2, 4)}) == 3:
        if form[3] == form[2] + form[4] and args[1].shape[-1] == args[2].shape[0]:
            return args[1] @ args[2]
        if form[3] == form[4] + form[2] and args[1].shape[-1] == args[2].shape[1]:
            return linear(args[1], args[2])
    return torch.einsum(*args)


# These would reach the dispatcher as fused kernels, as writes into views, or with the batch moved.
STOCK_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.einsum: _einsum,
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    torch.rnn_tanh_cell: lambda *args: _sums(*args).tanh(),
    torch.rnn_relu_cell: lambda *args: _sums(*args).relu(),
}
