"""Finds a cell's graph at every call, so that any change to the cell takes effect.

The cell runs once, on stand-ins, and its calls of torch functions are looked up in a tree of those
seen before. That computes nothing. Only a cell that leaves the tree is recorded anew."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seqfuse._scan.composites import STOCK_FUNCTIONS
from seqfuse._scan.effects import Snapshot
from seqfuse._scan.graph import Node, Recorder, Unfusable, name_of, names

Step = Callable[[list[Tensor], list[Tensor]], list[Tensor]]

_MOST_TRACES = 512
_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in names("shape dtype device ndim is_cuda is_cpu")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    *(Tensor.is_complex, torch.is_floating_point, torch.is_complex, torch.numel),
    torch.device,
}
# These act on values or on autograd without an operator that would show it.
_REFUSED = {Tensor.tolist, Tensor.numpy, Tensor.item, Tensor.register_hook, Tensor.backward}
_REFUSED |= {Tensor.requires_grad_, Tensor.detach_, torch.autograd.grad}
_NUMBERS = {int, float, bool}
_HASHABLE = {str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}


@dataclass(eq=False)
class Trace:
    states: list[Node]
    results: list[Node]
    plans: dict[Any, Any] = field(default_factory=dict)  # what later stages make of it


@dataclass(eq=False)
class _Branch:
    """After a call. Its result is stand-ins or the indices of known tensors, or else a refusal."""

    result: Any
    next: dict[Any, Any] = field(default_factory=dict)


class _Unknown(BaseException):  # which no `except Exception` in a cell catches
    pass


_roots: dict[Any, _Branch] = {}
_recorded = 0


@cache
def _element(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty((), dtype=dtype, device=device)


def _stand_in(tensor: Tensor) -> Tensor:
    return _element(tensor.dtype, tensor.device).expand(tensor.shape)


class _Calls(TorchFunctionMode):
    """Follows the tree, or with a recorder, extends it."""

    def __init__(self, root: _Branch, given: list[Tensor], recorder: Recorder | None) -> None:
        self.branch, self._recorder = root, recorder
        self._tensors = list(given)
        self._indices = {id(tensor): index for index, tensor in enumerate(given)}
        self._has_grad, self._device = torch.is_grad_enabled(), given[-1].device.type
        self._had_grad = self._has_grad
        self.outers: list[Tensor] = []

    def _add(self, tensor: Tensor) -> None:
        self._indices[id(tensor)] = len(self._tensors)
        self._tensors.append(tensor)

    def key_of(self, item: Any) -> Any:
        if (index := self._indices.get(id(item))) is not None:
            return index
        kind = type(item)
        if kind in _NUMBERS:
            return kind, item if item else repr(item)  # since -0.0 == 0.0
        if kind in _HASHABLE:
            return item
        if kind is nn.Parameter or kind is Tensor:
            if item.layout != torch.strided:
                raise Unfusable("uses a sparse tensor")
            if self._recorder:
                self._recorder.declare(item, "outer", len(self.outers))
            self._add(item)
            self.outers.append(item)
            return item.dtype, item.device, item.shape, item.stride()
        if isinstance(item, list | tuple):
            return kind, *map(self.key_of, item)
        if kind is slice:
            return kind, *map(self.key_of, (item.start, item.stop, item.step))
        if isinstance(item, float | torch.Generator | torch.layout):
            return kind, item
        if hasattr(item, "__index__") and not isinstance(item, Tensor):
            return kind, item.__index__()
        raise Unfusable(f"gives PyTorch a {kind.__name__}")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _QUERIES:
            return func(*args, **(kwargs or {}))
        if torch.is_grad_enabled() != self._has_grad:  # which only C++ can have changed
            raise Unfusable(f"calls {_name(func)} in a custom autograd function")
        if func is torch._C._set_grad_enabled:
            self._has_grad = args[0]
            return func(*args)
        cast = torch.is_autocast_enabled(self._device) and torch.get_autocast_dtype(self._device)
        key = (
            func,
            cast,
            self._has_grad,
            *map(self.key_of, args),
            (kwargs and self.key_of(list(kwargs.items()))) or 0,
        )
        if self._recorder:
            return self._record(self._recorder, key, func, args, kwargs or {})
        if (branch := self.branch.next.get(key)) is None:
            raise _Unknown
        self.branch = branch
        if isinstance(branch.result, str):
            raise Unfusable(branch.result)
        kind, parts = branch.result
        results = []
        for part in parts:
            if type(part) is int:
                results.append(self._tensors[part])
            else:
                self._add(part)
                results.append(part)
        return results[0] if kind is None else kind(results)

    def _record(self, recorder: Recorder, key: Any, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            if func in _REFUSED:
                raise Unfusable(f"calls {_name(func)}")
            recorder.is_open, recorder.detaches = True, self._had_grad and not self._has_grad
            result = STOCK_FUNCTIONS.get(func, func)(*args, **kwargs)
            results = result if isinstance(result, list | tuple) else [result]
            if not all(isinstance(item, Tensor) for item in results):
                raise Unfusable(f"calls {_name(func)}")
        except Unfusable as error:
            self.branch.next[key] = _Branch(str(error))
            raise
        finally:
            recorder.is_open = False
        parts: list[Any] = []
        for tensor in results:
            if id(tensor) in self._indices:
                parts.append(self._indices[id(tensor)])
            else:
                with torch._C._DisableTorchDispatch():
                    parts.append(_stand_in(tensor))
                self._add(tensor)
        kind = type(result) if results is result else None
        self.branch = self.branch.next.setdefault(key, _Branch((kind, parts)))
        return result


def _name(func: Any) -> str:
    return name_of(func.__self__ if name_of(func) in ("__get__", "__set__") else func)


def _follow(step: Step, root: _Branch) -> tuple[Trace, list[Tensor]] | None:
    frames, states = root.result
    try:
        with _Calls(root, frames + states, None) as calls:
            results = step(frames, states)
    except _Unknown:
        return None
    found = calls.branch.next.get(calls.key_of(results))
    return (found, calls.outers) if found else None


def _record(step: Step, root: _Branch, frames: list[Tensor], states: list[Tensor]) -> None:
    recorder = Recorder()
    for position, frame in enumerate(frames):
        recorder.declare(frame, "frame", position)
    nodes = [recorder.declare(state, "state", position) for position, state in enumerate(states)]
    recorder.is_open = False
    with ExitStack() as stack:
        # Autocast's cache would hide casts, and checkpointing counts the tensors that are saved.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(id, lambda _: states[0]))
        with recorder, _Calls(root, frames + states, recorder) as calls:
            results = step(frames, states)
    key = calls.key_of(results)
    calls.branch.next[key] = Trace(nodes, [recorder.node_of(result) for result in results])


def trace(
    cell: Any, step: Step, form: Any, inputs: list[Tensor], states: list[Tensor]
) -> tuple[Trace, list[Tensor]]:
    """The cell's graph, and the tensors that it closes over. `step` calls the cell with lists, and
    `form` tells how it packs them."""
    global _recorded  # noqa: PLW0603

    def examples() -> tuple[list[Tensor], list[Tensor]]:
        return [x.detach()[0] for x in inputs], [state.detach() for state in states]

    key = (
        getattr(cell, "__code__", type(cell)),
        form,
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        *[(x.shape[1:], x.dtype, x.device) for x in inputs],
        *[(state.shape, state.dtype, state.device) for state in states],
    )
    if (root := _roots.get(key)) is None:
        root = _roots[key] = _Branch([list(map(_stand_in, part)) for part in examples()])
    snapshot = Snapshot(cell)

    def watched(action: Callable[..., Any], *more: Any) -> Any:
        try:
            return action(step, root, *more)
        finally:
            if snapshot.undo():
                raise Unfusable("changes a Python object outside itself")

    if found := watched(_follow):
        return found  # type: ignore[no-any-return]
    _recorded += 1
    if _recorded % _MOST_TRACES == 0:
        _roots.clear()
    watched(_record, *examples())
    if found := watched(_follow):
        return found  # type: ignore[no-any-return]
    raise Unfusable("does not do the same at every call")
