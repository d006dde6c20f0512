"""The plain loop, for cells that cannot be fused."""

import torch
from torch import Tensor

from seqfuse._scan.tracing import Step


def _where(flags: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(flags.view(-1, *[1] * (other.dim() - 1)), chosen, other)


def run_loop(
    step: Step,
    inputs: list[Tensor],
    states: list[Tensor],
    active: Tensor | None,
    cut: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """`active` and `cut` are (T, N, 1): where a sequence has a frame, and where it starts anew."""
    frames, outputs = [x.unbind() for x in inputs], []
    for t in range(len(frames[0]))[:: -1 if reverse else 1]:
        if cut is not None:
            states = [_where(cut[t], state.new_zeros(()), state) for state in states]
        after = step([frame[t] for frame in frames], states)
        if active is None:
            states, output = after, after[0]
        else:
            states = [_where(active[t], *pair) for pair in zip(after, states, strict=True)]
            output = _where(~active[t], after[0].new_zeros(()), after[0])
        outputs.append(output)
    return torch.stack(outputs[::-1] if reverse else outputs), states
