"""An elementwise operator and its derivative as instructions. Operators outside the table below go
through PyTorch's decompositions. Every derivative is recorded from autograd, so it agrees with the
loop's at kinks and ties too."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from seqfuse._scan.graph import (
    RESHAPES,
    Node,
    Recorder,
    Unfusable,
    in_order,
    instances,
    name_of,
    replaced,
)
from seqfuse._scan.values import BINARY, UNARY, Builder, Value


def _power(b: Builder, x: Any, exponent: Any) -> Value:
    if isinstance(exponent, Value):
        return b("pow", x, exponent)
    if exponent in (0, 1, 2, 3, 4):
        return b("mul", _power(b, x, exponent - 1), x) if exponent else b.value(1)
    if exponent in (-1, -2):
        return b("div", 1, _power(b, x, -exponent))
    root = {0.5: "sqrt", -0.5: "rsqrt"}.get(exponent)
    return b(root, x) if root else b("pow", x, exponent)


def _clamp(b: Builder, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else b("maximum", x, min)
    return x if max is None else b("minimum", x, max)


def _trunc(b: Builder, x: Any) -> Value:
    return b("where", b("lt", x, 0), b("neg", b("floor", b("neg", x))), b("floor", x))


def _divide(b: Builder, x: Any, y: Any, rounding_mode: Any = None) -> Value:
    if rounding_mode is not None:
        raise Unfusable("divides with a rounding mode")
    return b("div", x, y)


def _round(b: Builder, x: Any, decimals: int = 0) -> Value:
    return b("div", b("round", b("mul", x, 10.0**decimals)), 10.0**decimals)


def _same(_: Builder, x: Any, *__: Any, **___: Any) -> Any:
    return x


def _primitive(op: str) -> Callable[..., Value]:
    return lambda b, *args: b(op, *args)


_RULES: dict[str, Callable[..., Any]] = {
    **{op: _primitive(op) for op in (*UNARY, *BINARY, "where")},
    **dict.fromkeys((*RESHAPES, "detach", "expand", "broadcast_in_dim", "conj"), _same),
    **dict.fromkeys(("_to_copy", "convert_element_type"), _same),
    "add": lambda b, x, y, alpha=1: b("add", x, b("mul", y, alpha)),
    "sub": lambda b, x, y, alpha=1: b("sub", x, b("mul", y, alpha)),
    "rsub": lambda b, x, y, alpha=1: b("sub", y, b("mul", x, alpha)),
    "div": _divide,
    "pow": _power,
    "round": _round,
    "trunc": _trunc,
    "ceil": lambda b, x: b("neg", b("floor", b("neg", x))),
    "reciprocal": lambda b, x: b("div", 1, x),
    "exp2": lambda b, x: b("pow", 2, x),
    "log2": lambda b, x: b("div", b("log", x), math.log(2)),
    "log10": lambda b, x: b("div", b("log", x), math.log(10)),
    "tan": lambda b, x: b("div", b("sin", x), b("cos", x)),
    "sinh": lambda b, x: b("div", b("sub", b("expm1", x), b("expm1", b("neg", x))), 2),
    "cosh": lambda b, x: b("div", b("add", b("exp", x), b("exp", b("neg", x))), 2),
    "atanh": lambda b, x: b("div", b("sub", b("log1p", x), b("log1p", b("neg", x))), 2),
    "gt": lambda b, x, y: b("lt", y, x),
    "ge": lambda b, x, y: b("le", y, x),
    "isnan": lambda b, x: b("ne", x, x),
    **dict.fromkeys(("sign", "sgn"), lambda b, x: b("sub", b("lt", 0, x), b("lt", x, 0))),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda b, x: b("eq", x, 0)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda b, x, y: b("where", x, y, 0)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda b, x, y: b("where", x, 1, y)),
    "masked_fill": lambda b, x, mask, value: b("where", mask, value, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda b, x, most: _clamp(b, x, None, most),
    "relu": lambda b, x: b("maximum", x, 0),
    "leaky_relu": lambda b, x, slope=0.01: b("where", b("lt", 0, x), x, b("mul", x, slope)),
    "sigmoid_backward": lambda b, grad, y: b("mul", grad, b("mul", y, b("sub", 1, y))),
    "tanh_backward": lambda b, grad, y: b("mul", grad, b("sub", 1, b("mul", y, y))),
    "threshold_backward": lambda b, grad, x, least: b("where", b("le", x, least), 0, grad),
}
_GIVE_TRUTHS = {"lt", "le", "gt", "ge", "eq", "ne", "isnan", "logical_not", "bitwise_not"}


@contextmanager
def _plain_autograd() -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
    ):
        yield


def _emit(b: Builder, results: list[Node], given: list[Value]) -> list[Value]:
    values: dict[Node, Value] = {}
    for node in in_order(results, lambda node: node.operands):
        if node.op == "state":
            value = given[node.args[0]]
        elif node.op in ("full", "constant"):
            value = b.value(node.args[0])
        elif node.name in _RULES:
            args, kwargs = replaced(Node, values.get, (node.args, node.kwargs))
            value = b.value(_RULES[node.name](b, *args, **kwargs))
            if node.dtype == torch.bool and node.name not in _GIVE_TRUTHS:
                value = b("ne", value, 0)
            elif not node.dtype.is_floating_point and node.dtype != torch.bool:
                value = _trunc(b, value)
        else:
            raise Unfusable(f"applies {node.op} to its state")
        values[node] = value
    return [values[node] for node in results]


class Formula:
    """An operator with all its arguments but the tensors, which are slots."""

    @dataclass(frozen=True)
    class Slot:
        is_truth: bool

    _known: ClassVar[dict[Any, "Formula"]] = {}

    @classmethod
    def of(cls, op: Any, args: Any, kwargs: dict[str, Any]) -> "Formula":
        key = (op, repr((tuple(args), kwargs)))
        if len(cls._known) > 10_000:
            cls._known.clear()
        return cls._known.setdefault(key, cls(op, tuple(args), kwargs))

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self._arguments = op, (args, kwargs)
        self._slots = list(instances(Formula.Slot, (*args, *kwargs.values())))

    def __call__(self, *tensors: Tensor) -> Any:
        rest = iter(tensors)

        def fill(slot: Formula.Slot) -> Tensor:
            return next(rest).bool() if slot.is_truth else next(rest)

        args, kwargs = replaced(Formula.Slot, fill, self._arguments)
        return self.op(*args, **kwargs)

    @cached_property
    def _graphs(self) -> tuple[Node, list[Node | None]]:
        """The result, and each slot's gradient. The result's own gradient is one more operand."""
        recorder = Recorder(keeps=lambda op: name_of(op) in _RULES)
        with _plain_autograd():
            dtypes = [torch.bool if slot.is_truth else torch.float64 for slot in self._slots]
            *operands, grad = [
                torch.ones(2, dtype=d, device="cpu") for d in (*dtypes, torch.float64)
            ]
            for position, tensor in enumerate((*operands, grad)):
                recorder.declare(tensor, "state", position)
            wanted = [
                operand.requires_grad_() for operand in operands if operand.is_floating_point()
            ]
            with recorder:
                result = self(*operands)
                # torch.autograd.grad would import SymPy.
                grads = (
                    result.requires_grad
                    and torch.autograd.Variable._execution_engine.run_backward(
                        (result,), (grad,), False, False, tuple(wanted), True, accumulate_grad=False
                    )
                )
        found = dict(zip(map(id, wanted), grads or (), strict=False))
        of_slots = [found.get(id(operand)) for operand in operands]
        return recorder.node_of(result), [g if g is None else recorder.node_of(g) for g in of_slots]

    def forward(self, b: Builder, args: list[Value]) -> Value:
        return _emit(b, [self._graphs[0]], args)[0]

    def has_gradient(self, slot: int) -> bool:
        node = self._graphs[1][slot]
        return node is not None and node.op != "full"

    def backward(self, b: Builder, args: list[Value], grad: Value, slot: int) -> Value:
        node = self._graphs[1][slot]
        assert node
        return _emit(b, [node], [*args, grad])[0]
