"""Your own recurrent cell, on the persistent kernels."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from seqfuse import _C
from seqfuse._lengths import Lengths, as_tensor

State = TypeVar("State", bound=Tensor | tuple[Tensor, ...] | list[Tensor])

_WARNING = "seqfuse.scan runs the cell as a loop, because it "


def scan(
    cell: Callable[[Any, Any], Any],
    inputs: Tensor | tuple[Tensor, ...],
    state: State,
    *,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Tensor, State]:
    """Runs `state = cell(inputs[t], state)` for every step, as one kernel a pass where it can.

    `inputs` is (T, N, ...) and `state` is (N, ...). Either may be a tuple of such. Returns each
    step's state, or the first of its tuple, and the last state. `lengths`, `resets` and `reverse`
    are those of `seqfuse.LSTM`. A cell that cannot be fused runs as a loop, with a warning.
    """
    run = _scan
    if torch.compiler.is_dynamo_compiling() and _may_break_graph():
        run = torch.compiler.disable(_scan)
    return run(cell, inputs, state, lengths, resets, reverse, batch_first)


def _may_break_graph() -> bool:
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    if tracer.one_graph:
        warnings.warn(_WARNING + "is compiled with fullgraph=True", stacklevel=1)
    return not tracer.one_graph


# Dynamo calls it as it traces. `assume_constant_result` does this, but imports Dynamo.
_may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _as_list(given: Any, what: str) -> list[Tensor]:
    items = list(given) if isinstance(given, tuple | list) else [given]
    if not items or not all(isinstance(item, Tensor) for item in items):
        raise TypeError(f"seqfuse.scan: {what} must be a tensor or a tuple of tensors")
    return items


def _packer(given: Any) -> Callable[[list[Tensor]], Any]:
    if isinstance(given, Tensor):
        return lambda items: items[0]
    return (lambda items: type(given)(*items)) if hasattr(given, "_fields") else type(given)


def _shapes(tensors: list[Tensor]) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in tensors)


def _check(frames: list[Tensor], states: list[Tensor]) -> None:
    first = frames[0]
    if first.dim() < 2 or any(x.shape[:2] != first.shape[:2] for x in frames):
        raise ValueError(
            f"seqfuse.scan: inputs must share their steps and batch, got {_shapes(frames)}"
        )
    if any(state.shape[:1] != first.shape[1:2] for state in states):
        raise ValueError(
            f"seqfuse.scan: a state needs a row for each of the {first.shape[1]} sequences, "
            f"got {_shapes(states)}"
        )
    if any(tensor.device != first.device for tensor in frames + states):
        raise ValueError("seqfuse.scan: the inputs and the state must be on one device")


def _active(lengths: Lengths, like: Tensor) -> tuple[Tensor, Tensor]:
    """Where there are frames, and the lengths on that device."""
    (steps, batch), given = like.shape[:2], as_tensor(lengths, like)
    if given.shape != (batch,) or given.is_floating_point() or given.dtype == torch.bool:
        raise ValueError(
            f"seqfuse.scan: lengths must be {batch} integers, "
            f"got {given.dtype} of {_shapes([given])}"
        )
    is_valid, message = (
        (given.clamp(0, steps) == given).all(),
        f"seqfuse.scan: lengths must be in [0, {steps}]",
    )
    if not given.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(is_valid, message)
    elif not is_valid:
        raise ValueError(message)
    elif like.is_cuda and torch.cuda.is_current_stream_capturing():  # a copy would read them later
        given = torch.stack([like.new_full((), n, dtype=torch.int64) for n in given.tolist()])
    given = given.to(like.device, non_blocking=True)
    return torch.arange(steps, device=like.device).view(-1, 1, 1) < given.view(-1, 1), given


def _cut(resets: Tensor, active: Tensor | None, like: Tensor, reverse: bool) -> Tensor:
    if resets.dtype != torch.bool or resets.shape != like.shape[:2]:
        raise ValueError(
            f"seqfuse.scan: resets must be bool, with a flag for each frame, "
            f"got {resets.dtype} of {_shapes([resets])}"
        )
    cut = resets.to(like.device, copy=True).unsqueeze(2)
    cut = cut if active is None else cut & active
    return torch.cat([cut[1:], torch.zeros_like(cut[:1])]) if reverse else cut


def _without_padding(x: Tensor, active: Tensor, longest: Tensor) -> Tensor:
    """A real frame stands in for the padding. Zeros could make NaN, which a gradient of 0 keeps."""
    flags = active.view(*x.shape[:2], *[1] * (x.dim() - 2))
    return torch.where(flags, x, x.detach()[0].index_select(0, longest))


def _is_plain(tensors: list[Tensor]) -> bool:
    """Whether the kernels can take them, and nothing has to see each operator."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and tensors[0].device.type in ("cpu", "cuda")
        and all(type(x) in (Tensor, nn.Parameter) and x.numel() > 0 for x in tensors)
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and torch.autograd.forward_ad._current_level < 0
    )


def _scan(
    cell: Any, inputs: Any, state: Any, lengths: Any, resets: Any, reverse: bool, batch_first: bool
) -> tuple[Tensor, Any]:
    # Few programs call this, so the others are spared these imports.
    from seqfuse._scan.fused import run_fused
    from seqfuse._scan.graph import Unfusable
    from seqfuse._scan.loop import run_loop
    from seqfuse._scan.tracing import trace

    if not callable(cell):
        raise TypeError(
            f"seqfuse.scan: cell must be a module or a function, got {type(cell).__name__}"
        )
    frames, states = _as_list(inputs, "inputs"), _as_list(state, "state")
    pack_frames, pack_states = _packer(inputs), _packer(state)
    if batch_first:
        frames = [x.transpose(0, 1) if x.dim() > 1 else x for x in frames]
        resets = resets.t() if resets is not None and resets.dim() == 2 else resets
    _check(frames, states)
    active = None
    if lengths is not None:
        active, lengths = _active(lengths, frames[0])
        if active.numel() > 0:
            frames = [_without_padding(x, active, lengths.argmax()) for x in frames]
    cut = None if resets is None else _cut(resets, active, frames[0], reverse)

    def step(now: list[Tensor], before: list[Tensor]) -> list[Tensor]:
        after = _as_list(cell(pack_frames(now), pack_states(before)), "the cell's result")
        if [x.shape for x in after] != [x.shape for x in before]:
            raise ValueError(
                f"seqfuse.scan: the cell turned a state of {_shapes(before)} into {_shapes(after)}"
            )
        return after

    result, reason = None, ""
    if len(frames[0]) == 0:
        result = states[0].new_empty(0, *states[0].shape), states
    elif _is_plain(frames + states):
        try:
            dtypes = {x.dtype for x in states}
            if dtypes != {torch.double} and not dtypes <= {torch.half, torch.bfloat16, torch.float}:
                raise Unfusable(f"has a state of {', '.join(str(x.dtype) for x in states)}")
            traced = trace(cell, step, (type(inputs), type(state)), frames, states)
        except Exception as error:  # if it is the cell's own, the loop raises it again
            reason = str(error) if isinstance(error, Unfusable) else f"cannot be traced: {error!r}"
        else:
            try:
                result = run_fused(*traced, frames, states, [active, cut], reverse)
            except Unfusable as error:
                reason = str(error)
    outputs, finals = result or run_loop(step, frames, states, active, cut, reverse)
    if reason:
        _C.report_plan("scan", lambda: f"a loop, because the cell {reason}")
        warnings.warn(_WARNING + reason, stacklevel=3)
    finals = [final.to(given.dtype) for final, given in zip(finals, states, strict=True)]
    outputs = outputs.to(states[0].dtype)
    return outputs.transpose(0, 1) if batch_first else outputs, pack_states(finals)
