"""Runs a program on the CPU, in the interpreter of csrc/cpu/scan."""

import math

import torch
from torch import Tensor

from seqfuse import _C
from seqfuse._scan.programs import Array, Place, Program
from seqfuse._scan.values import BINARY, REDUCTIONS, UNARY, Value

# As in program.h.
_CODES = [
    *UNARY,
    *BINARY,
    "where",
    "sum",
    "spread",
    "max",
    "copy",
    "constant",
    "load",
    "store",
    "operand",
]
_CODES += ["multiply", "part"]


class CpuPass:
    """An instruction is (code, width, result, a, b, c). A register's number is 4 * index, plus 1
    if it is one value for all units, plus 2 if each sequence has its own. One that they share lasts
    until the next product."""

    description = "interpreted"

    def __init__(self, program: Program) -> None:
        self._products = program.products()
        self._arrays = program.read() + program.written()
        self._constants: list[float] = []
        self._registers: dict[Value, int] = {}
        self._counts = [0, 0]
        self._free: list[int] = []
        before: list[int] = []
        after: list[int] = []
        for carry in program.carries:
            result, width = self._allocate(carry.value, is_own=True), carry.value.width
            before += (
                self._load(result, carry.initial)
                if carry.initial
                else self._constant(result, width, 0)
            )
            after += self._store(carry.value, carry.final)
        step = self._write_step(program)
        shapes = [
            (self._arrays.index(p.weights), p.gates, p.rows, p.columns)
            for p in (v.detail for v in self._products)
        ]
        header = [program.is_forward, *self._counts, len(shapes), len(before) // 6, len(step) // 6]
        words = [*header, *(number for shape in shapes for number in shape), *before, *step, *after]
        with torch.inference_mode(False):
            self._code = torch.tensor(words, dtype=torch.int32, device="cpu")
            self._numbers = torch.tensor(self._constants, dtype=torch.float64, device="cpu")

    def _allocate(self, value: Value, is_own: bool) -> int:
        if is_own or not self._free:
            index = self._counts[is_own]
            self._counts[is_own] += 1
        else:
            index = self._free.pop()
        self._registers[value] = 4 * index + 2 * is_own + (value.width == 0)
        return self._registers[value]

    def _instruction(self, op: str, width: int, *operands: int) -> list[int]:
        return [_CODES.index(op), width or 1, *operands, 0, 0, 0][:6]

    def _constant(self, result: int, width: int, number: float) -> list[int]:
        self._constants.append(number)
        return self._instruction("constant", width, result, len(self._constants) - 1)

    def _load(self, result: int, place: Place) -> list[int]:
        return self._instruction(
            "load", place.width, result, self._arrays.index(place.array), place.column
        )

    def _store(self, value: Value, place: Place) -> list[int]:
        where = (self._arrays.index(place.array), place.column)
        return self._instruction("store", place.width, self._registers[value], *where)

    def _compute(self, value: Value, result: int) -> list[int]:
        if value.op == "constant":
            return self._constant(result, 0, value.detail)
        if value.op == "load":
            return self._load(result, value.detail)
        if value.op == "part":
            return self._instruction(
                "part", value.width, result, self._products.index(value.args[0]), value.detail
            )
        width = value.detail if value.op in REDUCTIONS else value.width
        return self._instruction(
            value.op, width, result, *(self._registers[arg] for arg in value.args)
        )

    def _write_step(self, program: Program) -> list[int]:
        values = [value for value in program.values() if value.op != "carry"]
        # The products cut a step into stages. Each sequence runs a whole stage at a time.
        stages, last_uses, stage = {}, {}, 0
        for value in values:
            stages[value] = stage
            last_uses.update(dict.fromkeys(value.args, value))
            stage += value.op == "product"
        # A new value waits in a register of its own, unless nothing reads the old one any more.
        order = {value: position for position, value in enumerate(values)}
        kept = {carry.next for carry in program.carries}
        carried = {carry.value for carry in program.carries}
        stores: dict[Value, list[Place]] = {}
        for value, place in program.stores:
            stores.setdefault(value, []).append(place)
        code = [
            word for v in stores if v in carried for p in stores[v] for word in self._store(v, p)
        ]
        copies, spare = [], {}
        for carry in program.carries:
            old, new = carry.value, carry.next
            is_free = old not in kept and order.get(last_uses.get(old, new), math.inf) <= order.get(
                new, -1
            )
            if is_free and new not in self._registers and new.width == old.width:
                self._registers[new] = self._registers[old]
            else:
                copies.append(carry)
                if new in carried:
                    spare[new] = Value("copy", (new,), new.width)
                    code += self._compute(spare[new], self._allocate(spare[new], is_own=True))
        for value in values:
            if value.op == "product":
                index, shape = self._products.index(value), value.detail
                width = shape.columns if program.is_forward else shape.rows
                for gate, arg in enumerate(value.args):
                    code += self._instruction("operand", width, self._registers[arg], index, gate)
                code += self._instruction("multiply", 1, 0, index)
            else:
                if value not in self._registers:
                    self._allocate(
                        value, value in kept or stages[last_uses.get(value, value)] != stages[value]
                    )
                code += self._compute(value, self._registers[value])
                code += [
                    word for place in stores.get(value, ()) for word in self._store(value, place)
                ]
            for arg in dict.fromkeys((*value.args, value)):
                register = self._registers.get(arg, 2)
                if last_uses.get(arg, arg) is value and not register & 2:
                    self._free.append(register // 4)
        for carry in copies:
            source = self._registers[spare.get(carry.next, carry.next)]
            code += self._instruction(
                "copy", carry.value.width, self._registers[carry.value], source
            )
        return code

    def __call__(
        self, tensors: dict[Array, Tensor | None], steps: int, batch: int, reverse: bool
    ) -> None:
        def as_frames(array: Array) -> Tensor:
            if (tensor := tensors[array]) is None:
                return torch.zeros(array.columns, dtype=array.dtype, device="cpu")
            tensor = tensor.to(array.dtype)
            return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

        arrays = list(map(as_frames, self._arrays))  # which leaves those that it writes as they are
        _C.interpret_scan(self._code, self._numbers, arrays, steps, batch, reverse)
