"""Records one step of a cell as a graph of ATen operators, without mutation."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from seqfuse._scan.composites import COMPOSITES, RANDOM_FILLS, fill_value

aten = torch.ops.aten


class Unfusable(Exception):
    """Its text completes "the cell runs as a loop, because it ..."."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IMPLICIT = torch._C.DispatchKey.CompositeImplicitAutograd
# Operators that only choose or arrange elements.
RESHAPES = names("view _unsafe_view reshape unsqueeze squeeze alias clone")
SPLITS = names("split unsafe_split split_with_sizes unsafe_split_with_sizes unbind")
ARRANGEMENTS = SPLITS | names("slice select cat stack transpose permute flip roll expand repeat")
# Everything else that the kernels have, but for elementwise operators.
_OTHERS = names("_to_copy detach mm sum mean var amax")
_UNTAGGED_ELEMENTWISE = names("hardswish hardsigmoid softplus elu _prelu_kernel")


@dataclass(eq=False)
class Node:
    """`op` is an operator, or "frame", "state", "outer", "constant", "full" or "draw"."""

    op: Any
    args: tuple[Any, ...]
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    device: torch.device | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.operands: list[Node] = list(instances(Node, (*self.args, *self.kwargs.values())))
        self.recurs: bool = self.op == "state" or any(node.recurs for node in self.operands)
        self.varies: bool = self.op in ("frame", "draw") or any(n.varies for n in self.operands)

    @property
    def name(self) -> str:
        return name_of(self.op)

    def argument(self, name: str) -> Any:
        for position, formal in enumerate(self.op._schema.arguments):
            if formal.name == name:
                given = self.args[position : position + 1]
                return given[0] if given else self.kwargs.get(name, formal.default_value)
        return None


def name_of(op: Any) -> str:
    if isinstance(op, OpOverload):
        return op._opname if op.namespace in ("aten", "prims") else str(op)
    return op if isinstance(op, str) else str(getattr(op, "__name__", op))


def is_elementwise(op: Any) -> bool:
    return isinstance(op, OpOverload) and (
        torch.Tag.pointwise in op.tags or name_of(op) in _UNTAGGED_ELEMENTWISE
    )


def instances(kind: type, arguments: Iterable[Any]) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, kind):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from instances(kind, argument)


def replaced(kind: type, change: Callable[[Any], Any], argument: Any) -> Any:
    if isinstance(argument, kind):
        return change(argument)
    if isinstance(argument, dict):
        return {name: replaced(kind, change, item) for name, item in argument.items()}
    if isinstance(argument, list | tuple):
        items = [replaced(kind, change, item) for item in argument]
        return items if isinstance(argument, list) else tuple(items)
    return argument


def in_order(results: Iterable[Any], operands: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """All that `results` depend on, each after its operands."""
    done: dict[Any, None] = {}
    pending = [(result, False) for result in reversed(list(results))]
    while pending:
        item, is_ready = pending.pop()
        if is_ready:
            done[item] = None
        elif item not in done:
            pending.append((item, True))
            pending += [(operand, False) for operand in reversed(list(operands(item)))]
    return list(done)


def _without_mutation(op: OpOverload) -> OpOverload:
    packet = getattr(aten, op._opname.removesuffix("_"), None) if op._opname[-1] == "_" else None
    formals = [(formal.name, str(formal.type)) for formal in op._schema.arguments]
    for name in packet.overloads() if packet else ():
        twin: OpOverload = getattr(packet, name)
        if [(formal.name, str(formal.type)) for formal in twin._schema.arguments] == formals:
            return twin
    raise Unfusable(f"writes into a tensor with {op}")


class Recorder(TorchDispatchMode):
    """Runs the operators on examples, for their shapes. It draws no random numbers, and changes no
    tensor that it was given."""

    def __init__(self, keeps: Callable[[Any], bool] | None = None) -> None:
        """An operator on the state that `keeps` refuses is recorded as its decomposition."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._keeps = keeps or _has_kernel
        self._tensors: dict[int, tuple[Tensor, Node | None]] = {}
        self._given: set[int] = set()
        self.is_open, self.detaches = True, False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import Dynamo, and that takes seconds

    def declare(self, tensor: Tensor, op: str, which: Any) -> Node:
        self._given.add(tensor.untyped_storage()._cdata)
        return self._bind(tensor, op, (which,))

    def node_of(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._tensors:
            raise Unfusable("uses a tensor that was made out of the tracer's sight")
        node = self._tensors[id(tensor)][1]
        if node is None:
            raise Unfusable("changes a tensor in place, through a view of it")
        return node

    def _bind(self, tensor: Tensor, op: Any, args: tuple[Any, ...], kwargs: Any = None) -> Node:
        node = Node(op, args, tuple(tensor.shape), tensor.dtype, tensor.device, kwargs or {})
        if self.detaches and not isinstance(op, str):
            node = Node(aten.detach.default, (node,), node.shape, node.dtype, node.device)
        self._tensors[id(tensor)] = (tensor, node)
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(op)
        if not self.is_open:
            raise Unfusable(f"reaches {op} through TorchScript or a custom autograd function")
        if name == "lift_fresh":
            self.declare(args[0], "constant", args[0])
            return args[0]
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _IMPLICIT):  # below autograd
            return self._record_parts(op._op_dk, (_IMPLICIT, *args), kwargs)
        operands, keywords = replaced(Tensor, self.node_of, (args, kwargs))
        recurs = any(node.recurs for node in instances(Node, (*operands, *keywords.values())))
        composite = COMPOSITES.get(op)
        if composite and (recurs or torch.Tag.nondeterministic_seeded in op.tags):
            return self._record_parts(composite, args, kwargs)
        if op in RANDOM_FILLS:
            self._prepare_to_change(args[0], op)
            self._bind(args[0], "draw", (op, *operands[1:]), keywords)
            return args[0]
        if (value := fill_value(name, args)) is not None:
            result = op(*args, **kwargs).fill_(value)
            self._bind(result, "full", (value,))
            return result
        _check_is_pure(op, args)
        if op._schema.is_mutable:
            twin = _without_mutation(op)
            self._prepare_to_change(args[0], op)
            result = self._record_parts(
                lambda: aten._to_copy(twin(*args, **kwargs), dtype=args[0].dtype), (), {}
            )
            if result.shape != args[0].shape:
                raise Unfusable(f"changes a tensor's shape with {op}")
            self._tensors[id(args[0])] = (args[0], self.node_of(result))
            return args[0].copy_(result)
        if recurs and not self._keeps(op):
            if op not in decomposition_table:
                raise Unfusable(f"applies {op} to its state")
            try:
                return self._record_parts(self._decomposition(op), args, kwargs)
            except Unfusable as error:
                raise Unfusable(f"applies {op} to its state") from error
        results = op(*args, **kwargs)
        if isinstance(results, Tensor):
            self._bind(results, op, operands, keywords)
        elif isinstance(results, list | tuple):
            whole = Node(op, operands, kwargs=keywords)
            for position, result in enumerate(results):
                self._bind(result, getitem, (whole, position))
        else:
            raise Unfusable(f"reads a tensor's value with {op}")
        return results

    def _decomposition(self, op: OpOverload) -> Any:
        """An elementwise operator is recorded in float64 alone. It can do without the wrappers that
        promote types, which import Dynamo."""
        return (
            inspect.unwrap(decomposition_table[op])
            if is_elementwise(op)
            else decomposition_table[op]
        )

    def _record_parts(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _prepare_to_change(self, target: Tensor, op: OpOverload) -> None:
        """Forgets the tensors that may share an element with `target`."""
        storage = target.untyped_storage()._cdata
        if storage in self._given:
            raise Unfusable(f"changes a tensor from outside with {op}")
        if self.detaches and self.node_of(target).name not in ("detach", "full", "draw"):
            raise Unfusable(f"hides {op} from autograd")
        marks = torch.zeros(target.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")

        def marks_of(view: Tensor) -> Tensor:
            return marks.as_strided(view.shape, view.stride(), view.storage_offset())

        marks_of(target).fill_(True)
        for key, (tensor, _) in self._tensors.items():
            is_alias = tensor is not target and tensor.untyped_storage()._cdata == storage
            if is_alias and marks_of(tensor).any():
                self._tensors[key] = (tensor, None)


def _has_kernel(op: OpOverload) -> bool:
    name = name_of(op)
    return is_elementwise(op) or (
        op.namespace == "aten" and name in RESHAPES | ARRANGEMENTS | _OTHERS
    )


def _check_is_pure(op: OpOverload, args: tuple[Any, ...]) -> None:
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise Unfusable(f"draws random numbers with {op}")
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
        indices = instances(Tensor, args[1:])
        if op is not aten.index.Tensor or any(
            i.dtype in (torch.bool, torch.uint8) for i in indices
        ):
            raise Unfusable(f"depends on a tensor's values through {op}")
    if op.namespace not in ("aten", "prims") or op in (aten.as_strided.default, aten.view.dtype):
        raise Unfusable(f"calls {op}")
    given = {formal.name: value for formal, value in zip(op._schema.arguments, args, strict=False)}
    if given.get("running_mean") is not None and given.get("training", True):  # no schema says so
        raise Unfusable(f"updates running statistics with {op}")
