"""The instructions that both back ends run. Each works on one unit, in float32 or float64, and a
truth value is 0 or 1."""

import math
from dataclasses import dataclass
from typing import Any

# In the order of csrc/cpu/scan/program.h.
UNARY = ["neg", "abs", "exp", "log", "log1p", "expm1", "sqrt", "rsqrt", "tanh", "sigmoid"]
UNARY += ["sin", "cos", "erf", "atan", "floor", "round"]
BINARY = ["add", "sub", "mul", "div", "pow", "minimum", "maximum", "lt", "le", "eq", "ne"]
REDUCTIONS = ("sum", "spread", "max")
EXCHANGES = (*REDUCTIONS, "product")


@dataclass(eq=False)
class Value:
    """A width of 0 is the same for all units. Beside the operations above and "where", there are:

    op           detail
    "constant"   the number
    "load"       its Place
    "carry"      its index
    reductions   the width of their operand
    "product"    its Multiplication
    "part"       which of a product's results
    """

    op: str
    args: tuple["Value", ...]
    width: int
    detail: Any = None


class Builder:
    """Makes each value once."""

    def __init__(self) -> None:
        self._known: dict[Any, Value] = {}

    def make(self, op: str, args: Any, width: int, detail: Any = None) -> Value:
        key = (op, tuple(args), width, repr(detail) if op == "constant" else detail)
        return self._known.setdefault(key, Value(op, tuple(args), width, detail))

    def value(self, given: Any) -> Value:
        return given if isinstance(given, Value) else self.make("constant", (), 0, float(given))

    def __call__(self, op: str, *given: Any) -> Value:
        args = [self.value(arg) for arg in given]
        numbers = [arg.detail if arg.op == "constant" else None for arg in args]
        neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op, math.nan)
        if numbers[-1] == neutral:
            return args[0]
        if numbers[0] == neutral and op in ("add", "mul"):
            return args[1]
        if op == "where" and numbers[0] is not None:
            return args[1] if numbers[0] else args[2]
        return self.make(op, args, max(arg.width for arg in args))
