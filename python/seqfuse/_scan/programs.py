"""Makes the forward and backward programs of a lowered step.

The forward pass saves the state before each step and the results of its exchanges. From those the
backward pass computes the rest again, unit by unit."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from seqfuse._scan.elementwise import Formula
from seqfuse._scan.graph import in_order
from seqfuse._scan.lanes import Lane, LoweredStep, Product
from seqfuse._scan.values import Builder, Value

aten = torch.ops.aten


@dataclass(eq=False)
class Array:
    """(T, N, columns) if it `varies`, and otherwise (N, columns)."""

    dtype: torch.dtype
    varies: bool
    columns: int = 0


@dataclass(frozen=True)
class Place:
    array: Array
    column: int
    width: int


@dataclass(frozen=True)
class Multiplication:
    """With a matrix of `gates` blocks, each of `rows` by `columns`. Forward it takes one value and
    gives one for each gate. Backward it is the other way round."""

    weights: Array
    gates: int
    rows: int
    columns: int


@dataclass
class Carry:
    value: Value
    initial: Place | None  # or zero
    next: Value
    final: Place


@dataclass
class Program:
    is_forward: bool
    carries: list[Carry] = field(default_factory=list)
    stores: list[tuple[Value, Place]] = field(default_factory=list)

    def values(self) -> list[Value]:
        roots = [value for carry in self.carries for value in (carry.value, carry.next)]
        return in_order([*roots, *(value for value, _ in self.stores)], lambda value: value.args)

    def products(self) -> list[Value]:
        return [value for value in self.values() if value.op == "product"]

    def written(self) -> list[Array]:
        places = [*(carry.final for carry in self.carries), *(place for _, place in self.stores)]
        return list(dict.fromkeys(place.array for place in places))

    def read(self) -> list[Array]:
        arrays = [carry.initial.array for carry in self.carries if carry.initial]
        arrays += [value.detail.array for value in self.values() if value.op == "load"]
        return list(dict.fromkeys([*arrays, *(value.detail.weights for value in self.products())]))


def _append(array: Array, width: int) -> Place:
    array.columns += width or 1
    return Place(array, array.columns - (width or 1), width)


def _places(array: Array, lanes: list[Lane]) -> list[Place]:
    return [_append(array, lane.width) for lane in lanes]


def _add_part(parts: list[tuple[int, Place]], column: int, place: Place) -> None:
    """Joins it to the last part if it continues that, both in the input and in its array."""
    if parts:
        first, last = parts[-1]
        count = last.width or 1
        if last.array is place.array and column - first == place.column - last.column == count:
            parts[-1] = first, Place(last.array, last.column, count + (place.width or 1))
            return
    parts.append((column, place))


class Passes:
    """`wanted` tells which of the step's inputs need a gradient. With None there is no backward
    program. With `stored_as`, every array has that dtype."""

    def __init__(self, step: LoweredStep, wanted: Any, stored_as: torch.dtype | None) -> None:
        self._step, self._stored_as = step, stored_as
        self._real = torch.promote_types(step.state_dtypes[0], torch.float32)
        self.inputs = [self._array(node.dtype, node.varies) for node in step.inputs]
        self.initial = [self._array(dtype, False) for dtype in step.state_dtypes]
        self.final = [self._array(dtype, False) for dtype in step.state_dtypes]
        self.output = self._array(step.state_dtypes[0], True)
        self._states = [lane for lanes in step.states for lane in lanes]
        self._results = [lane for lanes in step.results for lane in lanes]

        b = Builder()
        carried = {s: b.make("carry", (), s.width, i) for i, s in enumerate(self._states)}
        values = self._evaluate(b, carried)
        self.forward = Program(is_forward=True)
        initial, final = self._state_places(self.initial), self._state_places(self.final)
        for i, (state, result) in enumerate(zip(self._states, self._results, strict=True)):
            self.forward.carries.append(Carry(values[state], initial[i], values[result], final[i]))
        outputs = [values[lane] for lane in step.outputs]
        self.forward.stores += zip(outputs, _places(self.output, step.states[0]), strict=True)

        self.backward: Program | None = None
        self.saved: list[Array] = []
        if wanted is not None:
            self._differentiate(wanted, values)

    def _array(self, dtype: torch.dtype, varies: bool) -> Array:
        return Array(self._stored_as or dtype, varies)

    def _state_places(self, arrays: list[Array]) -> list[Place]:
        pairs = zip(arrays, self._step.states, strict=True)
        return [place for array, lanes in pairs for place in _places(array, lanes)]

    def _multiplication(self, product: Product) -> Multiplication:
        weights = self.inputs[product.input]
        return Multiplication(weights, len(product.gates), product.width, product.operand.width)

    def _evaluate(self, b: Builder, given: dict[Lane, Value]) -> dict[Lane, Value]:
        values = dict(given)
        for lane in self._step.lanes:
            if lane in given:
                continue
            args = [values[arg] for arg in lane.args]
            if isinstance(lane.op, Formula):
                values[lane] = lane.op.forward(b, args)
            elif lane.op == "input":
                place = Place(self.inputs[lane.detail[0]], lane.detail[1], lane.width)
                values[lane] = b.make("load", (), lane.width, place)
            elif lane.op == "gate":
                product = b.make("product", args, 0, self._multiplication(lane.detail[0]))
                values[lane] = b.make("part", [product], lane.width, lane.detail[1])
            else:
                values[lane] = b.make(lane.op, args, 0, lane.detail)
        return values

    def _lanes_to_save(self) -> dict[Lane, torch.dtype]:
        users = defaultdict(list)
        recurring = set(self._states)  # but for the gates themselves
        for lane in self._step.lanes:
            for arg in lane.args:
                users[arg].append(lane)
                if lane.op != "gate" and (arg in recurring or arg.op == "gate"):
                    recurring.add(lane)
        saved = dict.fromkeys(self._states, self._real)
        for lane in self._step.lanes:
            if lane.op in ("sum", "spread"):  # a maximum must equal one of its operands to the bit
                saved[lane] = self._real
            elif lane.op == "gate":
                # Where a gate only has terms added to it, their sum alone is needed.
                total, dtype = lane, lane.detail[0].dtype
                while len(users[total]) == 1:
                    saved[total], user = dtype, users[total][0]
                    adds = getattr(user.op, "op", None) is aten.add.Tensor
                    if not adds or any(a in recurring for a in user.args if a is not total):
                        break
                    total = user
                saved[total] = dtype
        return saved

    def _differentiate(self, wanted: tuple[bool, ...], forward: dict[Lane, Value]) -> None:
        step, b = self._step, Builder()
        self.backward = program = Program(is_forward=False)
        self.grad_output = self._array(step.state_dtypes[0], True)
        self.grad_final = [self._array(dtype, False) for dtype in step.state_dtypes]
        self.grad_initial = [self._array(dtype, False) for dtype in step.state_dtypes]
        saved = self._lanes_to_save()
        loads = {lane: Value("load", (), lane.width) for lane in saved}  # placed once they are used
        values = self._evaluate(b, loads)

        carried = [b.make("carry", (), lane.width, i) for i, lane in enumerate(self._states)]
        places = _places(self.grad_output, step.states[0])
        seeds = [*zip(self._results, self._states, carried, strict=True)]
        seeds += [
            (lane, state, b.make("load", (), place.width, place))
            for lane, state, place in zip(step.outputs, step.states[0], places, strict=True)
        ]
        grads = _Gradients(self, b, step.lanes, values, wanted, seeds)

        initial, final = self._state_places(self.grad_final), self._state_places(self.grad_initial)
        for i, state in enumerate(self._states):
            program.carries.append(Carry(carried[i], initial[i], grads.of(state), final[i]))

        # For each input, the places whose sums are its gradient: (its first column, place).
        self.input_grads: dict[int, list[tuple[int, Place]]] = defaultdict(list)
        self.shared_grads: set[int] = set()  # the inputs with a place that an earlier one has too
        # For each matrix of weights, what its gates' gradients and its operand were.
        self.weight_grads: dict[int, tuple[Array, Array]] = {}
        stored: dict[Any, Place] = {}
        for product, gates in grads.of_gates.items():
            if wanted[product.input]:
                of_gates, operand = (
                    self._array(product.dtype, True),
                    self._array(product.dtype, True),
                )
                self.weight_grads[product.input] = (of_gates, operand)
                program.stores.append(
                    (values[product.operand], _append(operand, product.operand.width))
                )
                for grad in gates:
                    place = _append(of_gates, product.width)
                    stored[grad, product.width, of_gates.dtype] = place
                    program.stores.append((grad, place))
        inputs = [lane for lane in step.lanes if lane.op == "input" and grads.reaches(lane)]
        own: dict[int, Array] = {}
        owners: dict[Any, int] = {}
        for lane in sorted(inputs, key=lambda lane: lane.detail):
            (index, column), grad = lane.detail, grads.of(lane)
            given = self.inputs[index]
            key = (grad, lane.width, given.dtype if given.varies else None)
            if owners.setdefault(key, index) != index:
                self.shared_grads.add(index)
            if key not in stored:
                if given.varies:
                    array = own.setdefault(index, self._array(given.dtype, True))
                    stored[key] = _append(array, lane.width)
                    program.stores.append((grad, stored[key]))
                else:  # the sums of all inputs share an array, and so one sum over the batch
                    stored[key] = _append(
                        own.setdefault(-1, self._array(self._real, False)), lane.width
                    )
                    total = b.make("carry", (), lane.width, len(program.carries))
                    program.carries.append(Carry(total, None, b("add", total, grad), stored[key]))
            _add_part(self.input_grads[index], column, stored[key])

        used = set(program.values())
        arrays: dict[Any, Array] = {}
        for lane, load in loads.items():
            if load in used:
                array = arrays.setdefault(
                    (saved[lane], lane.width == 0), self._array(saved[lane], True)
                )
                load.detail = _append(array, lane.width)
                self.forward.stores.append((forward[lane], load.detail))
        self.saved = list(arrays.values())


class _Gradients:
    """Of every lane, in reverse mode."""

    def __init__(
        self,
        passes: Passes,
        b: Builder,
        lanes: list[Lane],
        values: dict[Lane, Value],
        wanted: tuple[bool, ...],
        seeds: list[tuple[Lane, Lane, Value]],
    ) -> None:
        self._b = b
        # By the width over which they are still to be summed, for a lane of width 0.
        self._terms: dict[Lane, dict[int, Value]] = defaultdict(dict)
        self.of_gates: dict[Product, list[Value]] = {}
        self._needed: set[Lane] = set()
        first_gates: dict[Product, Lane] = {}
        for lane in lanes:
            if lane.op == "gate":
                first_gates.setdefault(lane.detail[0], lane)
            is_source = lane.op in ("state", "gate") or (
                lane.op == "input" and wanted[lane.detail[0]]
            )
            if is_source or not self._needed.isdisjoint(lane.args):
                self._needed.add(lane)
        for lane, state, grad in seeds:
            self._add(lane, state.width, grad)

        for lane in reversed(lanes):
            args = [values[arg] for arg in lane.args]
            if lane.op == "gate":
                product, gate = lane.detail
                if self.reaches(lane):
                    zeros = [b.value(0)] * len(product.gates)
                    self.of_gates.setdefault(product, zeros)[gate] = self.of(lane)
                if lane is first_gates[product] and product in self.of_gates:
                    whole = b.make(
                        "product", self.of_gates[product], 0, passes._multiplication(product)
                    )
                    width = product.operand.width
                    self._add(product.operand, width, b.make("part", [whole], width, 0))
            elif not self.reaches(lane):
                continue
            elif lane.op == "sum":
                self._add(lane.args[0], lane.detail, self.of(lane))
            elif lane.op == "spread":
                apart = b("sub", args[0], b("mul", args[1], 1 / lane.detail))
                self._add(lane.args[0], lane.detail, b("mul", b("mul", self.of(lane), 2), apart))
            elif lane.op == "max":  # ties share the gradient
                is_tied = b("eq", args[0], values[lane])
                share = b("div", self.of(lane), b.make("sum", [is_tied], 0, lane.detail))
                self._add(lane.args[0], lane.detail, b("mul", share, is_tied))
            elif isinstance(lane.op, Formula):
                for slot, arg in enumerate(lane.args):
                    if arg in self._needed and lane.op.has_gradient(slot):
                        self._add(arg, lane.width, lane.op.backward(b, args, self.of(lane), slot))

    def _add(self, lane: Lane, width: int, grad: Value) -> None:
        if lane in self._needed:
            terms, over = self._terms[lane], 0 if lane.width else width
            terms[over] = self._b("add", terms.get(over, 0), grad)

    def reaches(self, lane: Lane) -> bool:
        return bool(self._terms.get(lane))

    def of(self, lane: Lane) -> Value:
        total = self._b.value(0)
        for over, term in self._terms[lane].items():
            total = self._b("add", total, self._b.make("sum", [term], 0, over) if over else term)
        return total
