"""The direct way to an operator behaves as torch.ops does."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from seqfuse._operators import operator

GENERAL, DIRECT = torch.ops.seqfuse._reduce.default, operator("_reduce")
X = torch.arange(6.0).view(2, 3)


def outcome(function, arguments):
    try:
        result = function(*arguments)
    except Exception as error:
        return type(error), str(error)
    return type(result), result.dtype, result.tolist()


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("position", "values"),
    [
        (0, [X, torch.nn.Parameter(X), X.as_subclass(Subclass), X.long(), None, 1.0, [X]]),
        (1, ["sum", "süm", "sum\0", b"sum", None]),
        (2, [1, 1.5, True, 2**70, float("nan"), torch.tensor(3.0), "2"]),
        (3, [(), [0], (0, 1), 1, (True,), (2,), (2**70,), (0.0,), torch.Size([1]), range(1), None]),
        (4, [True, 1, None]),
        (5, [torch.float64, torch.int32, float, 7, "float"]),
    ],
)
def test_any_argument_gives_the_same_result_or_error(position, values):
    for value in values:
        arguments = [X, "vector_norm", 2.0, (1,), False, None]
        arguments[position] = value
        assert outcome(DIRECT, arguments) == outcome(GENERAL, arguments)


def test_too_few_or_many_arguments_give_the_same_error():
    for arguments in ([], [X, "sum"], [X, "sum", 1.0, (), False, None, None]):
        assert outcome(DIRECT, arguments) == outcome(GENERAL, arguments)


def test_several_results_are_a_tuple():
    assert operator("_total_norm")([X[1, :2]], 2.0) == (5, 5)


@pytest.mark.parametrize("base", [TorchFunctionMode, TorchDispatchMode])
def test_modes_see_the_call(base):
    seen = []

    def record(self, function, types, arguments=(), keywords=None):
        seen.append(function)
        return function(*arguments, **(keywords or {}))

    hook = "__torch_function__" if base is TorchFunctionMode else "__torch_dispatch__"
    with type("Recorder", (base,), {hook: record})():
        DIRECT(X, "sum", 1.0, (), False, None)
    assert seen == [GENERAL]
