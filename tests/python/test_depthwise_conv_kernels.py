"""Every strategy of the depthwise convolution, forced, against float64."""

from itertools import cycle, product

import pytest
import torch

from seqfuse import _plans
from support import DTYPES
from window_support import LAYOUTS, check_conv


def check_forced(strategy, values, *arguments, **settings):
    with _plans.forced("depthwise_conv", strategy, **values), _plans.recorded() as plans:
        check_conv(*arguments, **settings)
    assert len(plans) == 2
    assert all(f": {strategy} " in plan for plan in plans), plans
    return plans


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_rolling_kernel(dtype, layout):
    kernels = [3] if dtype == torch.double else [1, 3, 5, 7]
    for kernel, stride, width in product(kernels, [1, 2], [0, 14, 16]):
        values = {
            "access": width,
            "share": 4 + width,
            "wide": width == 16,
        }  # an access of 0 is scalar
        settings = {"stride": stride, "padding": kernel // 2}
        shape = (40, 6, 11, width or 16)
        check_forced("rolling", values, shape, (kernel, kernel), dtype, "cuda", layout, **settings)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel", [1, 3, 5, 7])
def test_rolling_with_any_padding_dilation_and_multiplier(layout, kernel):
    steps = [(1, 1), (2, 1), (1, (2, 3))]
    paddings = [(0, 0), (1, 2), (kernel + 1, kernel + 2)]
    choices = cycle(product([1, 2], [1, 5, 99], [1, 4]))
    for (stride, dilation), padding in product(steps, paddings):
        multiplier, share, slots = next(choices)
        settings = {"stride": stride, "padding": padding, "dilation": dilation}
        arguments = (2, 5, 14, 23), (kernel, kernel), torch.float, "cuda", layout
        values = {"share": share, "slots": slots}
        check_forced("rolling", values, *arguments, multiplier=multiplier, **settings)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_lines(dtype, layout):
    steps = cycle([(1, 1), (2, 1), (1, 2), (3, 1), (1, 1)])
    choices = cycle(product([0, 2, 9], LAYOUTS, [1, 1, 2]))
    for kernel in [1, 2, 3, 4, 9, 16, 17, 20, 21, 31, 75, 127]:
        (stride, dilation), (warps, grad_layout, multiplier) = next(steps), next(choices)
        padding = [kernel // 2, (kernel - 1, 0), 0, kernel + 20][kernel % 4]
        settings = {"stride": stride, "padding": padding, "dilation": dilation}
        settings |= {"grad_layout": grad_layout, "multiplier": multiplier}
        arguments = (3, 35, 270), (kernel,), dtype, "cuda", layout
        check_forced("lines", {"warps": warps, "parts": 2}, *arguments, **settings)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("samples", "wide"), [(1, 0), (4, 0), (4, 1)])
def test_general(dtype, layout, samples, wide):
    for shape, kernel, settings in [
        ((5, 33, 9, 12), (4, 5), {"stride": (2, 3), "padding": (1, 6), "dilation": (2, 2)}),
        ((6, 3, 50), (11,), {"padding": (10, 0), "multiplier": 3}),
        ((3, 5, 7, 30), (1, 6), {"stride": (2, 1), "padding": (1, 3)}),
    ]:
        values = {"samples": samples, "parts": 40, "wide": wide}
        check_forced("general", values, shape, kernel, dtype, "cuda", layout, **settings)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("grad_layout", LAYOUTS)
def test_direct(dtype, layout, grad_layout):
    choices = cycle([(1, 1, 1), (1, 4, 5), (1, 64, 1), (3, 1, 5), (3, 4, 1), (3, 64, 5)])
    for shape, kernel, settings in [
        ((5, 33, 19, 22), (4, 5), {"stride": (2, 3), "padding": (1, 6), "dilation": (2, 2)}),
        ((30, 3, 50), (11,), {"padding": (10, 0), "multiplier": 3}),
        ((2, 70, 3, 3), (3, 3), {"padding": 1}),
        ((9, 5, 300), (2,), {"stride": 3}),
        ((3, 9, 20, 21), (1, 1), {"padding": 2, "multiplier": 2}),
        ((4, 6, 90), (127,), {"padding": 63}),
    ]:
        values = dict(zip(["parts", "slots", "taps"], next(choices), strict=True))
        settings["grad_layout"] = grad_layout
        check_forced("direct", values, shape, kernel, dtype, "cuda", layout, **settings)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("grad_layout", LAYOUTS)
def test_matrix(dtype, layout, grad_layout):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs the tensor cores of sm_80")
    lengths, parts = cycle([150, 256, 257, 600, 511]), cycle([1, 2, 9])
    windows = [
        (1, 1),
        (4, 1),
        (9, 1),
        (10, 1),
        (41, 1),
        (42, 1),
        (75, 1),
        (137, 1),
        (3, 4),
        (31, 3),
    ]
    for i, (kernel, dilation) in enumerate(windows):
        padding = [kernel // 2, (kernel - 1, 0), 0, kernel + 300][i % 4]
        settings = {"padding": padding, "dilation": dilation, "grad_layout": grad_layout}
        arguments = (3, 40, next(lengths)), (kernel,), dtype, "cuda", layout
        check_forced("matrix", {"parts": next(parts)}, *arguments, **settings)


@pytest.mark.parametrize(
    ("strategy", "kernel"),
    [
        ("direct", (2, 3)),
        ("general", (2, 3)),
        ("lines", (9,)),
        ("matrix", (9,)),
        ("rolling", (3, 3)),
    ],
    ids=str,
)
def test_each_subset_of_the_gradients(device, strategy, kernel):
    shape = (2, 8, *[20] * (len(kernel) - 1), 100)
    for dtype, *needs in product([torch.half, torch.float], *[[False, True]] * 3):
        if any(needs):
            with _plans.forced("depthwise_conv", strategy):
                check_conv(shape, kernel, dtype, device, needs=needs, padding=1)
