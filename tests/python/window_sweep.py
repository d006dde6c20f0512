"""Widths 1 to 70 and odd channel counts through every CUDA strategy, for compute-sanitizer."""

from itertools import cycle, product

import torch

from seqfuse import _plans
from window_support import LAYOUTS, check_conv, check_pool


def sweep(device):
    channels = cycle([1, 3, 7, 8, 17, 31, 33, 34, 65])
    dtypes = cycle([torch.half, torch.float, torch.bfloat16, torch.half, torch.double])
    for width, layout in product(range(1, 71), LAYOUTS):
        count, dtype, stride = next(channels), next(dtypes), 2 if width % 3 == 1 else 1
        square = [3, 5, 7, 3][width // 4 % 4]
        for strategy, kernel in [
            ("lines", (width // 2 + 1,)),
            ("rolling", (square, square)),
            ("general", (2, 4)),
        ]:
            shape = (3, count, *[4] * (len(kernel) - 1), width)
            with _plans.forced("depthwise_conv", strategy, parts=2):
                check_conv(
                    shape, kernel, dtype, device, layout, stride=stride, padding=kernel[-1] // 2
                )
        kernel = 3 if width == 1 or width % 16 < 8 else 2
        settings = {"kernel_size": kernel, "stride": 2, "padding": kernel - 2}
        for shape in [(3, count, 5, width), (1, 8, 3, width)]:
            check_pool(shape, dtype, device, layout, **settings)


if __name__ == "__main__":
    torch.manual_seed(0)
    sweep("cuda")
    print("swept")
