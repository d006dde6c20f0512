"""Computes what does not depend on the state, for all steps at once, with stock operators.

A node that varies gets a leading axis of steps. Operators without a rule here go through `vmap`,
which keeps the steps apart whatever the operator does."""

from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from seqfuse._scan.graph import RESHAPES, SPLITS, Node, in_order, is_elementwise, replaced

aten = torch.ops.aten

_ON_LAST_AXES = ("native_layer_norm", "_fused_rms_norm", "detach", "_to_copy")


def _rule(node: Node) -> Callable[..., Any]:
    op, name = node.op, node.name
    steps = (-1,) * node.varies
    if name in RESHAPES and 0 not in node.shape:  # a view may not suit another call's strides
        return lambda x, *_, **__: (
            x.reshape(*steps, *node.shape) if node.shape or steps else x.sum()
        )
    if not node.varies or op is getitem:
        return getattr(op, "_op", op)  # type: ignore[no-any-return]
    varying = [operand for operand in node.operands if operand.varies]
    if varying == [node.args[0]] and node.args[0].shape:
        if name in _ON_LAST_AXES:
            return op  # type: ignore[no-any-return]
        if name == "mm":
            return torch.matmul
        if name == "slice" or (name in SPLITS and name != "unbind"):
            axis = node.argument("dim") % len(node.args[0].shape) + 1
            if name == "slice":
                return lambda x, _=0, *rest: op(x, axis, *rest)
            return lambda x, sizes, _=0: op(x, sizes, axis)
    is_linear = name == "addmm" and len(node.args[0].shape) == 1 and not node.kwargs
    if is_linear and varying == [node.args[1]]:
        return lambda bias, x, weight: torch.nn.functional.linear(x, weight.t(), bias)
    if is_elementwise(op) and all(len(operand.shape) == len(node.shape) > 0 for operand in varying):
        return op  # type: ignore[no-any-return]

    def mapped(*args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        replaced(Tensor, tensors.append, (args, kwargs))

        def of_step(*operands: Tensor) -> Any:
            rest = iter(operands)
            own_args, own_kwargs = replaced(Tensor, lambda _: next(rest), (args, kwargs))
            return op(*own_args, **own_kwargs)

        axes = tuple(0 if operand.varies else None for operand in node.operands)
        return torch.vmap(of_step, axes)(*tensors)

    return mapped


class Hoisted:
    def __init__(self, results: list[Node]) -> None:
        self._results = results
        self._nodes = in_order(results, lambda node: node.operands)
        self._rules = {node: _rule(node) for node in self._nodes if not isinstance(node.op, str)}
        self.operators = [node.name for node in self._nodes if node.varies and node.op != "frame"]

    def __call__(self, inputs: list[Tensor], outers: list[Tensor]) -> list[Tensor]:
        values: dict[Node, Any] = {}
        for node in self._nodes:
            op, args = node.op, node.args
            if rule := self._rules.get(node):
                args = tuple(
                    [values[a] if type(a) is Node else replaced(Node, values.get, a) for a in args]
                )
                kwargs = node.kwargs and replaced(Node, values.get, node.kwargs)
                values[node] = rule(*args, **kwargs)
            elif op == "outer":
                values[node] = outers[args[0]]
            elif op == "frame":
                values[node] = inputs[args[0]]
            elif op == "constant":
                values[node] = args[0].clone() if args[0].is_inference() else args[0]
            elif op == "full":
                values[node] = torch.full(node.shape, args[0], dtype=node.dtype, device=node.device)
            else:
                empty = torch.empty(
                    len(inputs[0]), *node.shape, dtype=node.dtype, device=node.device
                )
                values[node] = args[0](empty, *args[1:], **node.kwargs)
        # A number for each step is no longer a scalar here, and so may have widened a result.
        results = [(values[node], node.dtype) for node in self._results]
        return [x if x.dtype == dtype else x.to(dtype) for x, dtype in results]
