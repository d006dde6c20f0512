"""Runs a traced cell: the hoisted operators, and then its kernels."""

from typing import Any

import torch
from torch import Tensor

from seqfuse import _C
from seqfuse._scan.autograd import Kernels, Recurrence
from seqfuse._scan.graph import Node, Unfusable
from seqfuse._scan.hoisting import Hoisted
from seqfuse._scan.lanes import lower
from seqfuse._scan.tracing import Trace
from seqfuse._scan.values import REDUCTIONS


def _remembered(known: dict[Any, Any], key: Any, make: Any) -> Any:
    """Refusals too."""
    if key not in known:
        try:
            known[key] = make()
        except Unfusable as error:
            known[key] = str(error)
    if isinstance(known[key], str):
        raise Unfusable(known[key])
    return known[key]


class _Plan:
    def __init__(self, trace: Trace, frames: int, flags: list[Tensor | None]) -> None:
        first = trace.states[0]
        active, cut = (
            None
            if flag is None
            else Node("frame", (frames + i,), (first.shape[0], 1), flag.dtype, flag.device)
            for i, flag in enumerate(flags)
        )
        self.step = lower(trace.states, trace.results, active, cut)
        self.hoisted = Hoisted(self.step.inputs)
        self.kernels: dict[Any, Any] = {}

    def describe(self, kernels: Kernels) -> str:
        products = [value.detail for value in kernels.passes.forward.products()]
        matrices = ", ".join(f"{p.gates * p.rows}x{p.columns}" for p in products) or "none"
        sums = sum(lane.op in REDUCTIONS for lane in self.step.lanes)
        return (
            f"fused ({kernels.description}); in each step: products {matrices}; reductions {sums}; "
            f"for all steps at once: {', '.join(self.hoisted.operators) or 'nothing'}"
        )


def run_fused(
    trace: Trace,
    outers: list[Tensor],
    inputs: list[Tensor],
    states: list[Tensor],
    flags: list[Any],
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """`flags` are the loop's `active` and `cut`."""
    device, (steps, batch) = states[0].device, inputs[0].shape[:2]
    if device.type == "cuda" and states[0].dtype == torch.float64:
        raise Unfusable("is in float64 on a GPU")
    key = tuple([flag is None for flag in flags])
    plan = _remembered(trace.plans, key, lambda: _Plan(trace, len(inputs), flags))
    with torch._C._DisableAutocast():  # its casts are in the graph
        try:
            given = plan.hoisted(inputs + flags, outers)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Unfusable(f"cannot take all steps at once: {error}") from error
        given += [state if state.dim() == 2 else state.reshape(batch, -1) for state in states]
        wanted = tuple([x.requires_grad for x in given]) if torch.is_grad_enabled() else ()
        is_exact = device.type == "cpu" or torch.backends.cuda.matmul.fp32_precision != "tf32"
        options = (is_exact, _C.forced_strategy("scan"))
        needs = wanted[: -len(states)] if any(wanted) else None
        kernels = _remembered(
            plan.kernels, (needs, options), lambda: Kernels(plan.step, needs, device, *options)
        )
        _C.report_plan("scan", lambda: plan.describe(kernels))
        output, *finals = Recurrence.apply(kernels, steps, reverse, *given)  # type: ignore[no-untyped-call]
    if states[0].dim() != 2:
        output = output.view(steps, *states[0].shape)
    return output, [
        x if s.dim() == 2 else x.view(s.shape) for x, s in zip(finals, states, strict=True)
    ]
