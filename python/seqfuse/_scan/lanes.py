"""Lowers a step's graph to lanes: vectors with one value for each unit of a sequence.

A tensor becomes a table of codes, shaped like one sequence's part of it. Each code names a lane, or
a hoisted tensor, and an element of that. Operators that only arrange elements are run on the table,
so any of them will do, as long as the units line up again wherever there is arithmetic."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from seqfuse._scan.elementwise import Formula
from seqfuse._scan.graph import (
    ARRANGEMENTS,
    RESHAPES,
    SPLITS,
    Node,
    Unfusable,
    in_order,
    is_elementwise,
    replaced,
)

aten = torch.ops.aten

MOST_GATES = 4  # of one product, which is what a warp's block of weights holds
_MOST_LANES = 32  # of one tensor
_SOURCE = 1 << 32  # a code is source * _SOURCE + element


@dataclass(eq=False)
class Lane:
    """A width of 0 is one value for the whole sequence.

    op                 detail
    "state", "input"   which one, and its first column
    "constant"         the number
    "gate"             its product, and its place there
    reductions         the width of their operand. The spread of x and its sum is Σ (x - mean)²
    a Formula
    """

    op: Any
    args: tuple["Lane", ...]
    width: int
    detail: Any = None


@dataclass(eq=False)
class Product:
    """Of one lane with the blocks of weights in `gates`: (matrix, first row, first column)."""

    operand: Lane
    width: int
    dtype: torch.dtype
    gates: list[tuple[Node, int, int]] = field(default_factory=list)
    input: int = -1  # the gates' blocks, one above the other


@dataclass
class LoweredStep:
    inputs: list[Node]  # hoisted, of shape (columns,), (1, columns) or (N, columns), or weights
    states: list[list[Lane]]  # each one's lanes, side by side
    results: list[list[Lane]]
    outputs: list[Lane]
    state_dtypes: list[torch.dtype]
    lanes: list[Lane]  # all that the results depend on, in order


_Group = dict[int, list[Lane]]  # what a reduction takes, by its number of units


def _derive(op: Any, node: Node, *args: Any, shape: Any, dtype: Any = None, **kwargs: Any) -> Node:
    return Node(op, (node, *args), tuple(shape), dtype or node.dtype, node.device, kwargs)


def _cast(node: Node, dtype: torch.dtype, device: Any) -> Node:
    if node.dtype == dtype and node.device == device:
        return node
    options = {"dtype": dtype, "device": device}
    return Node(aten._to_copy.default, (node,), node.shape, dtype, device, options)


def _narrow(matrix: Node, axis: int, first: int, count: int) -> Node:
    if count == matrix.shape[axis]:
        return matrix
    shape = [count if i == axis else size for i, size in enumerate(matrix.shape)]
    return _derive(aten.slice.Tensor, matrix, axis, first, first + count, shape=shape)


def _transposed(matrix: Node) -> Node:
    if matrix.name == "t":
        return matrix.operands[0]
    return _derive(aten.t.default, matrix, shape=matrix.shape[::-1])


def _count(size: int) -> Tensor:
    return torch.arange(size, device="cpu")


class _Lowering:
    def __init__(self, states: list[Node], parts: int) -> None:
        self.batch, self.device = states[0].shape[0], states[0].device
        self.is_double = states[0].dtype == torch.float64
        sizes = [math.prod(state.shape[1:]) for state in states]
        self.widths = sorted({size // parts if size % parts == 0 else size for size in sizes})[::-1]
        self.sources: list[Any] = []
        self.tables: dict[Node, Any] = {}
        self.known: dict[Any, Any] = {}
        self.inputs: list[Node] = []
        self.products: list[Product] = []
        self.states: list[list[Lane]] = []
        for index, (state, size) in enumerate(zip(states, sizes, strict=True)):
            width = self.width_for(size)
            lanes = [Lane("state", (), width, (index, i)) for i in range(0, size, width or 1)]
            self.states.append(lanes)
            self.tables[state] = self.table_of_lanes(lanes).view(1, *state.shape[1:])

    def width_for(self, size: int) -> int:
        """Of the lanes of a tensor whose elements are taken in their order."""
        width = next((width for width in self.widths if width > 1 and size % width == 0), size)
        return width if width > 1 else 0

    def source(self, item: Any) -> int:
        if (item, "source") not in self.known:
            self.known[item, "source"] = len(self.sources) * _SOURCE
            self.sources.append(item)
        return self.known[item, "source"]  # type: ignore[no-any-return]

    def lane(self, op: Any, args: Any, width: int, detail: Any = None) -> Lane:
        key = (op, tuple(args), width, repr(detail) if op == "constant" else detail)
        return self.known.setdefault(key, Lane(op, tuple(args), width, detail))  # type: ignore[no-any-return]

    def apply(self, op: Any, *args: Any) -> Lane:
        lanes = [arg for arg in args if isinstance(arg, Lane)]
        slots = [Formula.Slot(op is aten.where.self and not i) for i, _ in enumerate(args)]
        template = [s if isinstance(a, Lane) else a for s, a in zip(slots, args, strict=True)]
        return self.lane(Formula.of(op, template, {}), lanes, max(lane.width for lane in lanes))

    def times(self, lane: Lane, factor: Any) -> Lane:
        return self.apply(aten.mul.Tensor, lane, factor)

    def square(self, lane: Lane) -> Lane:
        return self.times(lane, lane)

    def add_up(self, lanes: list[Lane]) -> Lane:
        total = lanes[0]
        for lane in lanes[1:]:
            total = self.apply(aten.add.Tensor, total, lane)
        return total

    def table_of_lanes(self, lanes: list[Lane]) -> Tensor:
        return torch.cat([self.source(lane) + _count(lane.width or 1) for lane in lanes])

    def table(self, node: Node, is_batched: bool = True) -> Tensor:
        """Of a hoisted node, `is_batched` tells whether its first axis is the batch's."""
        if node.recurs:
            return self.tables[node]  # type: ignore[no-any-return]
        shape = (1, *node.shape[1:]) if is_batched else node.shape
        if node.op == "full":
            code = self.source(self.lane("constant", (), 0, float(node.args[0])))
            return torch.full(shape, code, device="cpu")
        # The parts of one hoisted tensor stay one input, with one gradient.
        whole = node.operands[0] if node.op is getitem else node
        if is_batched and whole.name in SPLITS | {"slice"} and self.spares_batch(whole):
            table = self.arrange(whole)
            return table if whole is node else table[node.args[1]]  # type: ignore[no-any-return]
        rows = self.batch if is_batched else 1
        key = (node, rows, "matrix")
        if key not in self.known:
            flat, size = node, math.prod(shape)
            if node.shape != (rows, size) and (node.shape != (size,) or is_batched or node.varies):
                flat = _derive(aten.reshape.default, node, shape=(rows, size))
            self.known[key] = flat
        return (self.source(self.known[key]) + _count(math.prod(shape))).view(shape)

    def input(self, node: Node) -> int:
        if node not in self.inputs:
            self.inputs.append(node)
        return self.inputs.index(node)

    def without_bias(self, node: Node) -> tuple[Node, Node] | None:
        """A kernel adds a bias for less than a pass over all the steps' gradients would cost."""
        if node.name != "addmm" or node.kwargs or not node.varies:
            return None
        bias, left, right = node.args
        if bias.shape != node.shape[1:] or bias.varies:
            return None
        product = _derive(aten.mm.default, left, right, shape=node.shape)
        return self.known.setdefault((node, "without bias"), product), bias

    def lane_at(self, codes: Tensor, why: str) -> Lane:
        """The lane that has `codes` for its units."""
        first, width = int(codes[0]), len(codes)
        source, column = self.sources[first // _SOURCE], first % _SOURCE
        is_one, is_run = bool((codes == first).all()), codes.equal(first + _count(width))
        if isinstance(source, Lane):
            if (source.width == 0 and is_one) or (is_run and source.width == width):
                return source
        elif (codes // _SOURCE == first // _SOURCE).all():
            if (is_one or is_run) and (parts := self.without_bias(source)):
                terms = [self.lane_at(self.source(part) + codes % _SOURCE, why) for part in parts]
                return self.add_up(terms)
            if not is_one and not is_run:
                order = (codes % _SOURCE).to(source.device)
                indices = Node("constant", (order,), (width,), order.dtype, source.device)
                shape = (*source.shape[:-1], width)
                source, column = (
                    _derive(aten.index_select.default, source, -1, indices, shape=shape),
                    0,
                )
            keeps = source.dtype in (torch.bool, torch.float16, torch.bfloat16, torch.float32)
            dtype = torch.float64 if self.is_double else source.dtype if keeps else torch.float32
            source = self.known.setdefault((source, "cast"), _cast(source, dtype, self.device))
            return self.lane("input", (), 0 if is_one else width, (self.input(source), column))
        raise Unfusable(f"mixes different units in {why}")

    def width_without_lanes(self, codes: Tensor) -> int:
        """For operands, one to a row, that are hoisted or have one value for the sequence."""
        size = codes.shape[1]
        width = self.width_for(size) or 1
        lanes = {i for i, source in enumerate(self.sources) if isinstance(source, Lane)}
        most = max(len(lanes.intersection(row)) for row in (codes // _SOURCE).tolist())
        return 1 if most * width > size else width

    def line_up(self, tables: list[Tensor], why: str) -> tuple[list[Tensor], list[list[Lane]]]:
        """Cuts flat tables of one size into lanes. Gives each cut's positions, and its lanes."""
        known = torch.tensor([getattr(source, "width", 0) for source in self.sources], device="cpu")
        codes = torch.stack(tables)
        widths, guides = known[codes // _SOURCE].max(0)  # at each position, the widest operand
        units = codes.gather(0, guides[None])[0] % _SOURCE
        cuts: list[Tensor] = []
        for known_width in widths.unique().tolist():
            positions = (widths == known_width).nonzero().flatten()
            width = known_width or self.width_without_lanes(codes[:, positions])
            order = units[positions] if known_width else _count(len(positions)) % width
            if len(positions) % width != 0 or len(positions) > _MOST_LANES * width:
                raise Unfusable(f"mixes different units in {why}")
            cuts += positions[order.argsort(stable=True)].view(width, -1).t()
        return cuts, [[self.lane_at(table[cut], why) for table in tables] for cut in cuts]

    def spares_batch(self, node: Node) -> bool:
        first = node.operands[0]
        rank = len(first.shape) + (node.name == "stack")
        if node.name == "permute":
            return bool(node.argument("dims")[0] % rank == 0)
        axes = [node.argument(name) for name in ("dim", "dims", "dim0", "dim1")]
        flat = [axis for item in axes for axis in (item if isinstance(item, list) else [item])]
        named = [axis % rank for axis in flat if axis is not None]
        return bool(named) and 0 not in named

    def arrange(self, node: Node) -> Any:
        args, kwargs = replaced(Node, self.table, (node.args, node.kwargs))
        return node.op(*args, **kwargs)

    def elementwise(self, node: Node, op: Any, args: Any, kwargs: Any) -> Tensor:
        shape = (1, *node.shape[1:])
        tables = []
        for operand in node.operands:
            is_batched = len(operand.shape) == len(shape) and operand.shape[0] == self.batch
            if operand.recurs and not is_batched:
                raise Unfusable(f"broadcasts across the batch in {node.op}")
            tables.append(self.table(operand, is_batched).expand(shape).flatten())
        template = replaced(Node, lambda arg: Formula.Slot(arg.dtype == torch.bool), (args, kwargs))
        formula = Formula.of(op, *template)
        result = torch.empty_like(tables[0])
        for cut, lanes in zip(*self.line_up(tables, str(node.op)), strict=True):
            width = max(lane.width for lane in lanes)
            result[cut] = self.table_of_lanes([self.lane(formula, lanes, width)])
        return result.view(shape)

    def reduce(self, node: Node) -> Tensor:
        table = self.table(node.operands[0])
        axes = sorted(axis % table.dim() for axis in node.argument("dim") or [0])
        if 0 in axes:
            raise Unfusable(f"reduces over the batch with {node.op}")
        count = math.prod(table.shape[axis] for axis in axes)
        rows = table.movedim(axes, list(range(-len(axes), 0))).reshape(-1, count)
        if len(rows) in self.widths and len(rows) > 1 and count <= _MOST_LANES:  # across lanes
            groups = [{1: [self.lane_at(column, str(node.op)) for column in rows.t()]}]
        elif len(rows) <= _MOST_LANES:
            groups = [{} for _ in rows]
            for group, row in zip(groups, rows, strict=True):
                for cut, (lane,) in zip(*self.line_up([row], str(node.op)), strict=True):
                    group.setdefault(len(cut), []).append(lane)
        else:
            raise Unfusable(f"reduces groups of units with {node.op}")
        results = [self.reduction(node, group, count) for group in groups]
        return self.table_of_lanes(results).view(1, *node.shape[1:])

    def over_units(self, op: str, lane: Lane, width: int) -> Lane:
        return lane if width == 1 else self.lane(op, [lane], 0, width)

    def total(self, group: _Group, term: Callable[[Lane], Lane] = lambda lane: lane) -> Lane:
        sums = {width: self.add_up(list(map(term, lanes))) for width, lanes in group.items()}
        return self.add_up([self.over_units("sum", lane, width) for width, lane in sums.items()])

    def reduction(self, node: Node, group: _Group, count: int) -> Lane:
        if node.name == "amax":
            larger = functools.partial(self.apply, aten.maximum.default)
            parts = {width: functools.reduce(larger, lanes) for width, lanes in group.items()}
            return functools.reduce(
                larger, [self.over_units("max", x, w) for w, x in parts.items()]
            )
        if node.name != "var":
            return self.times(self.total(group), 1 / count if node.name == "mean" else 1)
        correction = node.argument("correction")
        freedom = count - (1 if correction is None else correction)
        return self.times(self.spread(group, count), 1 / freedom if freedom > 0 else math.inf)

    def spread(self, group: _Group, count: int) -> Lane:
        """Σ (x - mean)², in the same exchange as the mean where that can be."""

        def squares_about(mean: Lane) -> Lane:
            return self.total(group, lambda x: self.square(self.apply(aten.sub.Tensor, x, mean)))

        total, (width, lanes) = self.total(group), next(iter(group.items()))
        if self.is_coarse:
            of_mean = self.times(self.square(total), 1 / count)
            spread = self.apply(aten.sub.Tensor, self.total(group, self.square), of_mean)
            return self.apply(aten.clamp_min.default, spread, 0)
        if len(group) > 1 or width == 1:
            return squares_about(self.times(total, 1 / count))
        # That of the units' own sums, and that within each unit.
        own = self.add_up(lanes)
        between = self.times(self.lane("spread", [own, total], 0, width), 1 / len(lanes))
        if len(lanes) == 1:
            return between
        return self.add_up([between, squares_about(self.times(own, 1 / len(lanes)))])

    def gate(self, operand: Lane, width: int, dtype: torch.dtype, block: Any) -> Lane:
        key = (operand, width, dtype, "product")
        if key not in self.known or len(self.known[key].gates) == MOST_GATES:
            self.known[key] = Product(operand, width, dtype)
            self.products.append(self.known[key])
        product = self.known[key]
        product.gates.append(block)
        return Lane("gate", (operand,), width, (product, len(product.gates) - 1))

    def multiply(self, node: Node) -> Tensor:
        left, right = node.args
        if right.recurs or right.varies:
            raise Unfusable(f"has weights that change from step to step in {node.op}")
        matrix, rows = _transposed(right), node.shape[1]
        width = self.width_for(rows)
        codes = self.table(left).flatten()
        # A run ends where the next code does not follow it.
        starts = [0, *((codes.diff() != 1).nonzero().flatten() + 1).tolist(), len(codes)]
        if len(starts) > _MOST_LANES or rows > _MOST_LANES * (width or 1):
            raise Unfusable(f"has too many parts in {node.op}")
        terms: list[list[Lane]] = []
        for start, end in pairwise(starts):
            source = self.sources[int(codes[start]) // _SOURCE]
            columns = _narrow(matrix, 1, start, end - start)
            if isinstance(source, Node):
                part = _narrow(source, 1, int(codes[start]) % _SOURCE, end - start)
                part = _cast(part, node.dtype, self.device)
                table = self.table(
                    _derive(aten.mm.default, part, _transposed(columns), shape=node.shape)
                )
                terms.append([self.lane_at(cut, "mm") for cut in table.flatten().split(width or 1)])
                continue
            operand = self.lane_at(codes[start:end], str(node.op))
            if operand.width > 0 and width > 0:
                blocks = [(matrix, row, start) for row in range(0, rows, width)]
                terms.append([self.gate(operand, width, node.dtype, block) for block in blocks])
                continue
            cuts = (
                self.table(columns, is_batched=False).flatten().split(width or operand.width or 1)
            )
            lanes = [self.apply(aten.mul.Tensor, operand, self.lane_at(cut, "mm")) for cut in cuts]
            terms.append([self.lane("sum", lanes, 0, operand.width)] if operand.width else lanes)
        sums = [self.add_up(list(lanes)) for lanes in zip(*terms, strict=True)]
        return self.table_of_lanes(sums).view(1, rows)

    def lower(self, node: Node) -> Any:
        name, is_whole = node.name, node.name in SPLITS
        if 0 in node.shape:
            raise Unfusable(f"makes an empty tensor with {node.op}")
        if not is_whole and (node.shape[:1] != (self.batch,) or node.device != self.device):
            raise Unfusable(f"moves or mixes the batch with {node.op}")
        is_real = node.dtype.is_floating_point and (node.dtype == torch.float64) == self.is_double
        if not (is_whole or is_real or node.dtype == torch.bool):
            raise Unfusable(f"makes {node.dtype} of its state with {node.op}")
        first = node.operands[0]
        if node.op is getitem:
            return self.tables[first][node.args[1]]
        if name == "_to_copy" and node.dtype == torch.bool:
            return self.elementwise(node, aten.ne.Scalar, (first, 0), {})
        if name == "_to_copy" and first.dtype == torch.bool:
            return self.elementwise(node, aten.mul.Tensor, (first, 1.0), {})
        if name in RESHAPES or name == "_to_copy":
            return self.table(first).reshape(1, *node.shape[1:])
        if name == "detach":
            return self.elementwise(node, aten.detach.default, (first,), {})
        if name in ("expand", "repeat") and len(first.shape) == len(node.shape):
            return node.op(self.table(first), [1, *node.args[1][1:]])
        if name in ARRANGEMENTS and self.spares_batch(node):
            return self.arrange(node)
        if name == "slice" and first.shape == node.shape:
            return self.table(first)
        if name == "mm":
            return self.multiply(node)
        if name in ("sum", "mean", "var", "amax"):
            return self.reduce(node)
        if is_elementwise(node.op):
            return self.elementwise(node, node.op, node.args, node.kwargs)
        raise Unfusable(f"moves or mixes the batch with {node.op}")

    def weights_of(self, product: Product) -> Node:
        runs: list[list[Any]] = []
        for matrix, row, column in product.gates:
            if runs and runs[-1] == [matrix, runs[-1][1], row, column]:
                runs[-1][2] += product.width
            else:
                runs.append([matrix, row, row + product.width, column])
        parts = [
            _narrow(_narrow(matrix, 1, column, product.operand.width), 0, first, end - first)
            for matrix, first, end, column in runs
        ]
        shape = (len(product.gates) * product.width, product.operand.width)
        whole = Node(aten.cat.default, (parts,), shape, product.dtype, self.device)
        return parts[0] if len(parts) == 1 else whole

    def finish(self, states: list[Node], results: list[Node], active: Any, cut: Any) -> LoweredStep:
        zero, given = self.lane("constant", (), 0, 0.0), self.states

        def flag(node: Node) -> Lane:
            return self.lane_at(self.table(node).flatten(), "a mask")

        for state, lanes in zip(states, given, strict=True) if cut else ():
            kept = [self.apply(aten.where.self, flag(cut), zero, lane) for lane in lanes]
            self.tables[state] = self.table_of_lanes(kept).view_as(self.tables[state])
        nodes = in_order(results, lambda node: node.operands)
        # Beside products in 16 bits, a variance may come from float32 sums of x and x².
        self.is_coarse = any(n.name == "mm" and n.recurs and n.dtype.itemsize == 2 for n in nodes)
        for node in nodes:
            if node.recurs and node not in self.tables:
                self.tables[node] = self.lower(node)
        after = []
        for result, lanes in zip(results, given, strict=True):
            cuts = self.table(result).flatten().split(lanes[0].width or 1)
            after.append([self.lane_at(cut, "the new state") for cut in cuts])
        outputs = after[0]
        if active:
            outputs = [self.apply(aten.where.self, flag(active), lane, zero) for lane in outputs]
            after = [
                [
                    self.apply(aten.where.self, flag(active), *pair)
                    for pair in zip(new, old, strict=True)
                ]
                for new, old in zip(after, given, strict=True)
            ]
        roots = [lane for lanes in (*given, *after, outputs) for lane in lanes]
        lanes = in_order(roots, lambda lane: lane.args)
        for product in self.products:
            if any(lane.op == "gate" and lane.detail[0] is product for lane in lanes):
                product.input = len(self.inputs)
                weights = self.weights_of(product)  # a node of its own, even if it is an input too
                self.inputs.append(weights)
        return LoweredStep(self.inputs, given, after, outputs, [s.dtype for s in states], lanes)


def lower(states: list[Node], results: list[Node], active: Any, cut: Any) -> LoweredStep:
    """`active` and `cut` are None or nodes of shape (N, 1): where a sequence has a frame, and where
    it starts anew."""
    errors = []
    for parts in (1, 2, 3, 4):  # a state may hold several vectors side by side
        try:
            return _Lowering(states, parts).finish(states, results, active, cut)
        except Unfusable as error:
            errors.append(error)
    raise errors[0]
