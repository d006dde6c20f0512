"""CTC with its output layer against F.linear, log_softmax and F.ctc_loss, with all gradients.

A CPU gets an eighth of each named batch. Each row also has our gradient's error, each side's peak
memory, our time with an odd number of classes over that with one fewer, and the time of F.linear
with `seqfuse.ctc_loss`.
"""

import random
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import seqfuse
from harness import DTYPES, Options, Report, Row, Shape, argument_parser, log_uniform, parse_options
from transducer import compare, step_of

FIELDS = "T,N,D,C,labels"
SHAPES: dict[str, Shape] = {
    "cjk": (256, 64, 512, 6625, 30),
    "words": (80, 256, 120, 18385, 25),
    "bpe": (500, 32, 512, 1025, 100),
    "characters": (400, 32, 256, 30, 60),
}


def draw_shape(generator: random.Random) -> Shape:
    size = partial(log_uniform, generator)
    while True:
        steps, batch, classes = size(20, 2000), size(1, 256), size(28, 20_000)
        if steps * batch * classes < (2**29 if torch.cuda.is_available() else 2**24):
            return steps, batch, size(32, 1024), classes, size(1, steps // 3)


def random_problem(shape: Shape, like: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    steps, batch, features, classes, labels = shape
    weight = torch.randn(classes, features) / features**0.5
    floats = [torch.randn(steps, batch, features), weight, torch.zeros(classes)]
    integers = [
        torch.randint(1, classes, (batch, labels)),
        torch.full((batch,), steps),
        torch.full((batch,), labels),
    ]
    return [x.to(like) for x in floats], [x.to(like.device) for x in integers]


def stock(
    input: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, frames: Tensor, counts: Tensor
) -> Tensor:
    real = torch.promote_types(input.dtype, torch.float)
    return F.ctc_loss(F.linear(input, weight, bias).log_softmax(2, real), targets, frames, counts)


def unfused(
    input: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, frames: Tensor, counts: Tensor
) -> Tensor:
    return seqfuse.ctc_loss(F.linear(input, weight, bias), targets, frames, counts)


def measure(options: Options, name: str, shape: Shape, dtype: str) -> Row:
    like = torch.empty(0, dtype=DTYPES[dtype], device=options.device)
    if name in SHAPES and options.device.type == "cpu":
        shape = shape[0], shape[1] // 8, *shape[2:]
    floats, integers = random_problem(shape, like)
    ours, peer, details = compare(
        options,
        step_of(seqfuse.linear_ctc_loss, floats, integers),
        step_of(stock, floats, integers),
        step_of(stock, [x.double() for x in floats], integers),
        step_of(
            seqfuse.linear_ctc_loss, *random_problem((*shape[:3], shape[3] ^ 1, shape[4]), like)
        ),
    )
    if shape[3] % 2 == 1:
        details["one_class_more"] **= -1
    details["unfused_us"] = options.timer.kernel_time(step_of(unfused, floats, integers))
    return Row(f"{dtype} linear_ctc_loss", name, ours, peer, details)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argument_parser(__doc__, FIELDS, SHAPES), argv)
    report = Report("linear_ctc", options)
    for dtype in options.dtypes or ["bf16" if options.device.type == "cuda" else "fp32"]:
        for name, shape in options.shapes(SHAPES, draw_shape).items():
            report.add(measure(options, name, shape, dtype))
    report.finish()


if __name__ == "__main__":
    main()
