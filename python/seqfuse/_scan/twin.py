"""A lowered step as a loop of stock operators, which autograd can differentiate again."""

from typing import Any

import torch
from torch import Tensor

from seqfuse._scan.lanes import Lane, LoweredStep


def run_with_stock_operators(
    step: LoweredStep, given: list[Tensor], steps: int, reverse: bool
) -> list[Tensor]:
    """Takes and gives what `Recurrence` does."""
    real, batch = torch.promote_types(step.state_dtypes[0], torch.float32), len(given[-1])
    tensors = [tensor.to(real) for tensor in given]
    states = tensors[len(step.inputs) :]
    frames: list[Any] = [
        x.unbind() if n.varies else [x] * steps for n, x in zip(step.inputs, tensors, strict=False)
    ]
    values: dict[Lane, Tensor] = {}

    def compute(lane: Lane, t: int) -> Any:
        args = [values[arg] for arg in lane.args]
        if lane.op in ("state", "input"):
            whole = states[lane.detail[0]] if lane.op == "state" else frames[lane.detail[0]][t]
            return whole.narrow(-1, lane.detail[1], lane.width or 1)
        if lane.op == "constant":
            return states[0].new_full((1,), lane.detail)
        if lane.op == "gate":
            product, gate = lane.detail
            return args[0] @ tensors[product.input].narrow(0, gate * lane.width, lane.width).t()
        if lane.op == "max":
            return args[0].expand(batch, lane.detail).amax(1, True)
        if lane.op in ("sum", "spread"):
            terms = args[0].expand(batch, lane.detail)
            return (terms if lane.op == "sum" else (terms - args[1] / lane.detail) ** 2).sum(
                1, True
            )
        return lane.op(*torch.broadcast_tensors(*args)).to(real)

    def side_by_side(lanes: list[Lane], like: list[Lane]) -> Tensor:
        return torch.cat([values[lane].expand(batch, like[0].width or 1) for lane in lanes], 1)

    outputs = []
    for t in range(steps)[:: -1 if reverse else 1]:
        for lane in step.lanes:
            values[lane] = compute(lane, t)
        outputs.append(side_by_side(step.outputs, step.states[0]))
        states = list(map(side_by_side, step.results, step.states))
    return [torch.stack(outputs[::-1] if reverse else outputs), *states]
