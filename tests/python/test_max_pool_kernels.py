"""Every strategy of max pooling, forced, against float64."""

from itertools import product

import pytest
import torch

from seqfuse import _plans
from support import DTYPES
from window_support import LAYOUTS, check_pool


def check_forced(strategy, *arguments, **settings):
    with _plans.forced("max_pool", strategy), _plans.recorded() as plans:
        check_pool(*arguments, **settings)
    training = [plans[0], plans[-1]]  # between them is the call that asks for indices
    assert all(plan.endswith(f": {strategy}") for plan in training), plans


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_halving(dtype, layout):
    for kernel, height, ceil_mode in product([2, 3], [2, 7, 10], [False, True]):
        if layout == "contiguous" and kernel == 3 and ceil_mode:
            continue  # a row then has one output too many for vectors
        width = 24 if layout == "contiguous" else height + 1
        settings = {"kernel_size": kernel, "stride": 2, "padding": kernel - 2}
        shape = (3, 16, height, width)
        check_forced("halving", shape, dtype, "cuda", layout, ceil_mode=ceil_mode, **settings)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("strategy", "layout"), [("vector", "channels_last"), *product(["single", "general"], LAYOUTS)]
)
def test_any_window(dtype, strategy, layout):
    for shape, settings in [
        ((5, 8, 11, 13), {"kernel_size": (3, 4), "stride": (2, 1), "padding": (1, 2)}),
        ((2, 8, 11, 13), {"kernel_size": 3, "stride": 2, "dilation": (2, 3), "ceil_mode": True}),
        ((1, 24, 40), {"kernel_size": 2, "stride": 3}),
    ]:
        check_forced(strategy, shape, dtype, "cuda", layout, **settings)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel", [(16, 16), (16, 17)], ids=str)
def test_the_largest_window_of_byte_positions_and_the_next(device, dtype, layout, kernel):
    check_pool((2, 8, 20, 21), dtype, device, layout, kernel_size=kernel, stride=2, padding=3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_the_cpu_scatters_for_large_windows_that_lie_apart(dtype, layout, ceil_mode):
    for shape, settings in [
        ((2, 19, 23, 30), {"kernel_size": 7, "padding": (3, 0)}),
        ((3, 5, 20, 41), {"kernel_size": (2, 5), "stride": (4, 9), "padding": (1, 2)}),
        ((2, 4, 130), {"kernel_size": 37, "stride": 40, "padding": 11}),
        ((1, 3, 16, 16), {"kernel_size": 16}),
    ]:
        with _plans.recorded() as plans:
            check_pool(shape, dtype, "cpu", layout, ceil_mode=ceil_mode, **settings)
        assert plans[-1].endswith(": scatter")


def test_the_scatter_drops_a_position_that_is_no_tap():
    gradient, positions = torch.ones(1, 2, 2, 2), torch.full((1, 2, 2, 2), 49, dtype=torch.uint8)
    window = 2, [7], [], [0], [1], False
    backward = torch.ops.seqfuse._max_pool_backward
    assert not backward(gradient, positions, [1, 2, 14, 14], False, *window).any()
