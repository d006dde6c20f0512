"""Writes a program as a cell for csrc/cuda/recurrent/persistent/scan/kernel.cuh.

The text is made of fixed words and of numbers. No name or string of a user's gets into it."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch

from seqfuse._scan.programs import Array, Multiplication, Place, Program
from seqfuse._scan.values import EXCHANGES, REDUCTIONS, UNARY, Value

_TYPES = {
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float32: "float",
    torch.bool: "uint8_t",
}
_EXPRESSIONS = {
    **{op: op + "f({})" for op in UNARY},
    "neg": "-{}",
    "abs": "fabsf({})",
    "round": "rintf({})",
    "tanh": "Math::tanh({})",
    "sigmoid": "Math::sigmoid({})",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "pow": "powf({}, {})",
    "minimum": "minimum({}, {})",
    "maximum": "maximum({}, {})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "where": "{} != 0 ? {} : {}",
}
_KINDS = {"sum": "kSum", "spread": "kSpread", "max": "kMaximum"}
_PACKET = 4  # floats


@dataclass(frozen=True)
class Layout:
    is_cluster: bool
    units: int  # of a block
    blocks: int  # of a team
    is_exact: bool  # float32 products to their full accuracy
    weight_registers: int  # at most, of a thread

    @property
    def threads(self) -> int:
        return self.units * 8 if self.is_cluster else 256

    def planes(self, product: Multiplication) -> int:
        return 2 if self.is_exact and product.weights.dtype == torch.float32 else 1

    def weights(self, program: Program) -> list[tuple[int, int]]:
        """For each product, weights.cuh's kMostHeld, and the bytes that go to shared memory."""
        hidden, products = self.units * self.blocks, [v.detail for v in program.products()]
        if not program.is_forward:
            blocks = self.units // 8 * math.ceil(hidden / self.threads)
        elif self.is_cluster:
            blocks = math.ceil(hidden / 64)
        else:
            blocks = self.units // 8 * math.ceil(hidden / 256)
        sizes = [4 * product.gates * self.planes(product) for product in products]
        for i, product in enumerate(products):
            if program.is_forward and product.gates == 1 and product.weights.dtype == torch.float32:
                sizes[i] = 8
        found = []
        for product, size in zip(products, sizes, strict=True):
            each = 2 if product.gates <= 2 else 1
            held = max(self.weight_registers // sum(sizes) // each, 1)
            found.append((held, max(blocks - held * each, 0) * size * 4 * self.threads))
        return found


def _number(value: float) -> str:
    bits = torch.tensor(value, dtype=torch.float32, device="cpu").view(torch.int32)
    return f"__uint_as_float({int(bits) % 2**32:#x})"


def _packets(reductions: list[Value]) -> list[list[Value]]:
    """A spread follows its sum."""
    spreads = {value.args[1]: value for value in reductions if value.op == "spread"}
    runs = [[v, spreads[v]] if v in spreads else [v] for v in reductions if v.op != "spread"]
    packets: list[list[Value]] = []
    for run in sorted(runs, key=len, reverse=True):
        if not packets or len(packets[-1]) + len(run) > _PACKET:
            packets.append([])
        packets[-1] += run
    return packets


def bound_operands(program: Program) -> None:
    """A float32 operand is scaled into float16's range, for which the team needs its largest."""
    for product in program.products() if program.is_forward else ():
        if product.detail.weights.dtype == torch.float32 and len(product.args) == 1:
            size = Value("abs", product.args, product.args[0].width)
            product.args += (Value("max", (size,), 0, product.detail.columns),)


class CellSource:
    def __init__(self, program: Program, layout: Layout) -> None:
        self._program, self._layout = program, layout
        self.arrays: list[Array] = [*program.read(), *program.written()]
        self._values = program.values()
        self._products = program.products()
        self._packets: list[list[Value]] = []
        self._code: dict[str, list[str]] = defaultdict(list)
        self._names: dict[Value, str] = {}
        self._fetched: list[Place] = []
        self._write_step()
        self.text = self._assemble()

    def _place(self, place: Place) -> str:
        kind, index = _TYPES[place.array.dtype], self.arrays.index(place.array)
        return f"Place<{kind}, {index}, {place.column}, {place.width}>()"

    def _define(self, part: str, value: Value, expression: str) -> None:
        name = f"v{len(self._names)}"
        self._code["members" if part == "begin" else "fields"].append(f"float {name};")
        self._names[value] = name if part == "begin" else f"s.{name}"
        self._code[part].append(f"{self._names[value]} = {expression};")

    def _compute(self, part: str, value: Value) -> None:
        if value.op == "constant":
            self._names[value] = _number(value.detail)
        elif value.op == "carry":
            self._define(part, value, f"c{value.detail}")
        elif value.op == "part":
            self._define(part, value, f"{self._names[value.args[0]]}[{value.detail}]")
        elif value.op == "load" and part == "begin":
            self._define(part, value, f"arrays.load({self._place(value.detail)})")
        elif value.op == "load":
            where = f"{self._place(value.detail)}, {len(self._fetched)}, step"
            self._fetched.append(value.detail)
            self._code["fetch"].append(f"arrays.fetch({where});")
            self._define(part, value, f"arrays.fetched({where})")
        else:
            self._define(
                part, value, _EXPRESSIONS[value.op].format(*map(self._names.get, value.args))
            )

    def _exchange(self, sending: str, receiving: str, values: list[Value]) -> None:
        packets = _packets([value for value in values if value.op in REDUCTIONS])
        first = len(self._packets)
        self._packets += packets
        products = [(self._products.index(v), v) for v in values if v.op == "product"]
        for i, packet in enumerate(packets, first):
            terms = ", ".join(self._names[value.args[0]] for value in packet)
            self._code[sending].append(f"r{i}.send(round, {{{terms}}});")
        for i, product in products:
            self._code[sending].append(
                f"p{i}.send(round, {', '.join(self._names[a] for a in product.args)});"
            )
        for i, packet in enumerate(packets, first):
            self._code[receiving].append(f"const auto reduced{i} = r{i}.receive(round);")
            for position, value in enumerate(packet):
                self._define(receiving, value, f"reduced{i}[{position}]")
        for i, product in products:
            self._names[product] = f"product{i}"
            self._code[receiving].append(f"const auto product{i} = p{i}.receive(round);")

    def _write_step(self) -> None:
        # Levels: -2 is the same in all steps, -1 needs only a step's inputs, and any other comes
        # after that many exchanges.
        levels: dict[Value, int] = {}
        for value in self._values:
            level = max((levels[arg] for arg in value.args), default=-2)
            if value.op == "carry":
                level = 0
            elif value.op == "load" and value.detail.array.varies:
                level = -1
            elif value.op in EXCHANGES and value.op != "spread":
                level = max(level, 0) + 1
            levels[value] = level
        last = max(levels.values())
        with_products = [levels[product] for product in self._products] or [max(last, 1)]
        cut = min(with_products) if self._program.is_forward else max(with_products)

        for level in range(-2, last + 1):
            part = {-2: "begin", -1: "prepare"}.get(level, "advance" if level < cut else "finish")
            values = [value for value in self._values if levels[value] == level]
            self._exchange("advance" if level <= cut else "finish", part, values)
            for value in values:
                if value.op not in EXCHANGES:
                    self._compute(part, value)
            for i, carry in enumerate(self._program.carries):
                if max(levels[carry.next], 0) == level:
                    self._code[part].append(f"c{i} = {self._names[carry.next]};")
        for i, carry in enumerate(self._program.carries):
            initial = f"arrays.load({self._place(carry.initial)})" if carry.initial else "0"
            self._code["members"].append(f"float c{i};")
            self._code["begin"].append(f"c{i} = {initial};")
            self._code["end"].append(f"arrays.store({self._place(carry.final)}, 0, c{i});")
        for value, place in self._program.stores:
            self._code["store"].append(
                f"arrays.store({self._place(place)}, step, {self._names[value]});"
            )

    def _assemble(self) -> str:
        layout, code = self._layout, self._code
        kind = "ForwardProduct" if self._program.is_forward else "BackwardProduct"
        parts = []  # (name, type, the arguments before its shared memory)
        for i, (value, (held, _)) in enumerate(
            zip(self._products, layout.weights(self._program), strict=True)
        ):
            p = value.detail
            shape = (
                f"{_TYPES[p.weights.dtype]}, {layout.planes(p)}, {p.gates}, {p.rows}, {p.columns}"
            )
            thread = f"on_channel(thread, {i}, {len(self._products)})"
            matrix = f"arguments.arrays[{self.arrays.index(p.weights)}]"
            parts.append(
                (f"p{i}", f"{kind}<Team, WeightShape<{shape}>, {held}>", f"{thread}, {matrix}")
            )
        for i, packet in enumerate(self._packets):
            reduced = ", ".join(f"Reduced{{{_KINDS[v.op]}, {v.detail}}}" for v in packet)
            thread = f"on_channel(thread, {i}, {len(self._packets)})"
            parts.append((f"r{i}", f"Reduction<Team, {reduced}>", f"{thread}, of_reductions"))
        words = max(len(self._fetched), 1)
        parts.append(("arrays", f"Arrays<Team, kArrays, {words}>", "thread, arguments"))

        def mail(letter: str) -> str:
            return " + ".join(
                ["0", *(f"{kind}::kMailBytes" for name, kind, _ in parts if name[0] == letter)]
            )

        def lines(part: str) -> str:
            return "".join(f"\n    {line}" for line in code[part])

        dtypes = {value.detail.weights.dtype for value in self._products}
        dtype = min(dtypes or {torch.float32}, key=lambda dtype: dtype.itemsize)
        is_exact = dtype == torch.float32 and layout.is_exact
        exchange = "kCluster" if layout.is_cluster else "kPolled"
        return f"""#include "cuda/recurrent/persistent/scan/kernel.cuh"
namespace seqfuse::cuda::recurrent::scan {{
struct Cell {{
  using Team = TeamShape<Exchange::{exchange}, {layout.units}, {layout.blocks}, {layout.threads}>;
  using Math = {"ExactMath" if is_exact else f"FastMath<{_TYPES[dtype]}>"};
  static constexpr int kArrays = {len(self.arrays)};
  static constexpr int kProductMailBytes = {mail("p")};
  static constexpr int kReductionMailBytes = {mail("r")};
  struct Shared {{ {" ".join(f"{kind}::Shared {name};" for name, kind, _ in parts)} }};
  struct Step {{ {" ".join(code["fields"])} }};
  {" ".join(f"{kind} {name};" for name, kind, _ in parts)}
  {" ".join(code["members"])}
  __forceinline__ Cell(const Team::Thread& thread, const Teams& of_reductions,
                       const Arguments<kArrays>& arguments, Shared& shared)
      : {", ".join(f"{name}({given}, shared.{name})" for name, _, given in parts)} {{}}
  __forceinline__ void begin() {{{lines("begin")} }}
  __forceinline__ void fetch(uint32_t step) {{{lines("fetch")} }}
  __forceinline__ void prepare(Step& s, uint32_t step) {{{lines("prepare")} }}
  __forceinline__ void advance(Step& s, Round round) {{{lines("advance")} }}
  __forceinline__ void finish(Step& s, Round round) {{{lines("finish")} }}
  __forceinline__ void store(const Step& s, uint32_t step) {{{lines("store")} }}
  __forceinline__ void end() {{{lines("end")} }}
}};
}}
"""
