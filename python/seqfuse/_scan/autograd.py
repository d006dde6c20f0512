"""The recurrence as one node of autograd's graph."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqfuse._scan.cpu import CpuPass
from seqfuse._scan.cuda import CudaPass
from seqfuse._scan.lanes import LoweredStep
from seqfuse._scan.programs import Array, Passes, Place, Program
from seqfuse._scan.twin import run_with_stock_operators

Pass = Callable[[dict[Array, Any], int, int, bool], None]


class Kernels:
    """Both passes of a step, for one choice of the inputs that need a gradient."""

    def __init__(self, step: LoweredStep, wanted: Any, device: torch.device, *options: Any) -> None:
        real = torch.promote_types(step.state_dtypes[0], torch.float32)
        self.step, self.device = step, device
        self.passes = passes = Passes(step, wanted, real if device.type == "cpu" else None)
        programs = [passes.forward, *filter(None, [passes.backward])]
        self._written = {program.is_forward: program.written() for program in programs}
        self._runs: list[Any]
        if device.type == "cpu":
            self._runs = [CpuPass(program) for program in programs]
        else:
            with ThreadPoolExecutor() as threads:
                self._runs = list(threads.map(lambda p: CudaPass(p, device, *options), programs))
        self.description = self._runs[0].description

    def run(
        self, program: Program, tensors: dict[Array, Any], steps: int, batch: int, reverse: bool
    ) -> None:
        """Adds the arrays that the program writes to `tensors`."""
        for array in self._written[program.is_forward]:
            shape = (steps, batch, array.columns) if array.varies else (batch, array.columns)
            tensors[array] = torch.empty(shape, dtype=array.dtype, device=self.device)
        self._runs[not program.is_forward](tensors, steps, batch, reverse == program.is_forward)


def _gradient(
    like: Tensor, parts: list[tuple[int, Place]], arrays: Callable[[Array], Tensor]
) -> Any:
    """Puts an input's gradient together from the places that hold its columns."""
    *outer, columns = like.shape
    pieces = []
    for _, place in parts:
        piece, count = arrays(place.array), place.width or 1
        piece = piece if count == place.array.columns else piece.narrow(-1, place.column, count)
        pieces.append(piece if piece.shape == like.shape else piece.sum_to_size(*outer, count))
    if len(pieces) == 1 and pieces[0].shape[-1] == columns:
        return pieces[0]
    grad = pieces[0].new_zeros(like.shape)
    for (column, _), piece in zip(parts, pieces, strict=True):
        grad.narrow(-1, column, piece.shape[-1]).add_(piece)
    return grad


class Recurrence(torch.autograd.Function):
    """Takes the step's inputs and then the flat states. Gives the outputs and the last states."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, steps: int, reverse: bool, *given: Tensor) -> Any:
        passes = kernels.passes
        tensors: dict[Array, Any] = dict(zip((*passes.inputs, *passes.initial), given, strict=True))
        kernels.run(passes.forward, tensors, steps, len(given[-1]), reverse)
        ctx.call = kernels, steps, reverse
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*given, *[tensors[array] for array in passes.saved])
        return tensors[passes.output], *[tensors[array] for array in passes.final]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        kernels, steps, reverse = ctx.call
        passes, saved, needs = kernels.passes, ctx.saved_tensors, ctx.needs_input_grad[3:]
        given = saved[: len(needs)]
        with torch._C._DisableAutocast():
            if torch.is_grad_enabled() or any(map(_is_special, grads)):
                return (
                    None,
                    None,
                    None,
                    *_differentiable(kernels, given, grads, needs, steps, reverse),
                )
            arrays = (
                *passes.inputs,
                *passes.initial,
                *passes.saved,
                passes.grad_output,
                *passes.grad_final,
            )
            tensors = dict(zip(arrays, (*saved, *grads), strict=True))
            kernels.run(passes.backward, tensors, steps, len(given[-1]), reverse)
            results: list[Any] = [None] * len(passes.inputs)
            totals: dict[Any, Tensor] = {}  # parameters share one sum over the batch, and one cast

            def total(dtype: torch.dtype, array: Array) -> Tensor:
                if (array, dtype) not in totals:
                    totals[array, dtype] = tensors[array].sum(0).to(dtype)
                return totals[array, dtype]

            for index, parts in passes.input_grads.items():
                like = given[index]
                source = partial(total, like.dtype) if like.dim() == 1 else tensors.__getitem__
                results[index] = _gradient(like, parts, source)
                if index in passes.shared_grads and (like.is_leaf or like.dim() < 3):
                    results[index] = results[index].clone()  # or two `.grad` would share memory
            for index, (of_gates, operand) in passes.weight_grads.items():
                results[index] = (
                    tensors[of_gates].flatten(0, 1).t().mm(tensors[operand].flatten(0, 1))
                )
        return None, None, None, *results, *[tensors[array] for array in passes.grad_initial]


def _is_special(grad: Tensor | None) -> bool:
    """Batched by `is_grads_batched`, say. The kernels cannot read those."""
    return grad is not None and (type(grad) is not Tensor or not torch._C._has_storage(grad))


def _differentiable(
    kernels: Kernels, given: Any, grads: Any, needs: Any, steps: int, reverse: bool
) -> Any:
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        given = [tensor.view_as(tensor) for tensor in given]  # one may be another's ancestor
        results = run_with_stock_operators(kernels.step, given, steps, reverse)
    pairs = [
        (r, g.to(r.dtype))
        for r, g in zip(results, grads, strict=True)
        if g is not None and r.requires_grad
    ]
    if not pairs:
        return [None] * len(needs)
    outputs, seeds = zip(*pairs, strict=True)
    wanted = [tensor for tensor, is_needed in zip(given, needs, strict=True) if is_needed]
    found = iter(
        torch.autograd.grad(outputs, wanted, seeds, create_graph=keeps_graph, allow_unused=True)
    )
    return [next(found) if is_needed else None for is_needed in needs]
