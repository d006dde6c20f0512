"""Odd widths and channels through every CUDA strategy. Its argument is the sanitizer's tool."""

import sys
from itertools import cycle, product

import torch

from seqfuse import _plans
from window_support import LAYOUTS, our_conv, our_pool


def sweep(device, conv, pool, widths=range(1, 71), most_matrix_channels=65):
    """`conv` and `pool` take the arguments of `check_conv` and `check_pool`."""
    channels = cycle([1, 3, 7, 8, 17, 31, 33, 34, 65])
    dtypes = cycle([torch.half, torch.float, torch.bfloat16, torch.half, torch.double])
    for width, layout in product(widths, LAYOUTS):
        count, dtype, stride = next(channels), next(dtypes), 2 if width % 3 == 1 else 1
        square = [3, 5, 7, 3, 1][width // 4 % 5]
        for strategy, kernel in [
            ("lines", (width // 2 + 1,)),
            ("rolling", (square, square)),
            ("general", (2, 4)),
            ("direct", (3, 2)),
        ]:
            shape = (3, count, *[4] * (len(kernel) - 1), width)
            with _plans.forced("depthwise_conv", strategy, parts=2, share=3, wide=width % 2):
                conv(shape, kernel, dtype, device, layout, stride=stride, padding=kernel[-1] // 2)
        with _plans.forced("depthwise_conv", "matrix", parts=2):
            shape = (
                3,
                min(count, most_matrix_channels) * (1 if layout == "contiguous" else 8),
                width,
            )
            conv(shape, (2 * width - 1,), torch.half, device, layout, padding="same")
        kernel = 3 if width == 1 or width % 16 < 8 else 2
        settings = {"kernel_size": kernel, "stride": 2, "padding": kernel - 2}
        for strategy, planes in [("general", count), (["", "vector"][width % 2], 8)]:
            with _plans.forced("max_pool", strategy):
                pool((3, planes, 5, width), dtype, device, layout, **settings)


class Launcher:
    """Runs both passes with no oracle. It keeps every tensor, because freeing waits for the GPU."""

    def __init__(self):
        self.kept = []

    def conv(self, shape, kernel, dtype, device, layout, **settings):
        weight = self.leaf((shape[1], 1, *kernel), dtype, device, "contiguous")
        bias = self.leaf(shape[1:2], dtype, device, "contiguous")
        if shape[-1] % 4 == 0:  # Then the last kernel mends the gradients.
            weight.detach().view(-1)[0] = torch.inf
        self.train(our_conv, [self.leaf(shape, dtype, device, layout), weight, bias], settings)

    def pool(self, shape, dtype, device, layout, **settings):
        self.train(our_pool(2), [self.leaf(shape, dtype, device, layout)], settings)

    def leaf(self, shape, dtype, device, layout):
        if layout == "contiguous":
            return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        return self.leaf((shape[0], *shape[2:], shape[1]), dtype, device, "contiguous").movedim(
            -1, 1
        )

    def train(self, function, leaves, settings):
        output = function(*leaves, **settings)
        loss = output.square().sum()  # an upstream gradient would import SymPy, which takes seconds
        self.kept += [loss, torch.autograd.grad(loss, leaves, retain_graph=True)]


if __name__ == "__main__":
    launcher = Launcher()
    if sys.argv[1] == "memcheck":
        sweep("cuda", launcher.conv, launcher.pool)
    else:  # Barriers do not depend on where a tensor ends, and racecheck is slow on `matrix`.
        sweep("cuda", launcher.conv, launcher.pool, [1, 8, 17, 33, 64], 2)
    torch.cuda.synchronize()
    print("swept")
