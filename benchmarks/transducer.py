"""The transducer's losses against the stock joiner and torchaudio's loss, with all gradients.

Lengths fall from full to half. A CPU gets an eighth of each named batch. Each row also has our
gradient's error, each side's peak memory, and our time with one class more. The joiner's has our
time on a trained model's values too.
"""

import random
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import seqfuse
from harness import (
    DTYPES,
    Options,
    Report,
    Row,
    Shape,
    argument_parser,
    can_import,
    largest_error,
    log_uniform,
    parse_options,
)
from window_cases import Step, training_step

FIELDS = "N,T,U,D,V"
SHAPES: dict[str, Shape] = {
    "zipformer": (30, 430, 100, 512, 512),
    "conformer": (16, 200, 60, 640, 1024),
    "characters": (32, 400, 200, 320, 32),
    "emformer": (8, 300, 80, 1024, 4096),
}


def draw_shape(generator: random.Random) -> Shape:
    size = partial(log_uniform, generator)
    while True:
        shape = size(1, 64), size(20, 600), size(2, 200), size(32, 1024), size(20, 5000)
        budget = 2**30 if torch.cuda.is_available() else 2**24
        if shape[0] * shape[1] * shape[2] * (shape[3] + shape[4]) < budget:
            return shape


def falling(longest: int, batch: int) -> Tensor:
    return torch.linspace(longest, longest / 2, batch).ceil()


def joiner(encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear((encoded[:, :, None] + predicted[:, None]).tanh(), weight, bias)


def random_problem(shape: Shape, like: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The joiner's inputs, and the targets and lengths as torchaudio needs them."""
    batch, frames, labels, features, classes = shape
    floats = [
        torch.randn(batch, frames, features),
        torch.randn(batch, labels + 1, features),
        torch.randn(classes, features) / features**0.5,
        torch.zeros(classes),
    ]
    targets = torch.randint(classes - 1, (batch, labels))
    integers = [targets, falling(frames, batch), falling(labels, batch)]
    return [x.to(like) for x in floats], [x.to(like.device, torch.int32) for x in integers]


def with_one_class_more(floats: list[Tensor]) -> list[Tensor]:
    """In front. The rest stays, since the values decide how many cells the gradient needs."""
    return [*floats[:-2], *(torch.cat([torch.zeros_like(x[:1]), x]) for x in floats[-2:])]


def trained_values(floats: list[Tensor], integers: list[Tensor]) -> list[Tensor]:
    """Each frame knows the label that is due, and the predictor the one that was just emitted."""
    encoded, predicted, weight, bias = floats
    targets, frames, counts = (x.long() for x in integers)
    codes = weight.sign()
    steps = torch.arange(encoded.shape[1], device=encoded.device)
    due = targets.gather(
        1, (steps * counts[:, None] // frames[:, None]).minimum(counts[:, None] - 1)
    )
    last = F.pad(codes[targets], (0, 0, 1, 0))
    blank = F.pad(bias.new_full((1,), 13), (len(bias) - 1, 0))
    return [codes[due] + encoded / 4, predicted / 4 - last, codes * 32 / codes.shape[1], blank]


def step_of(loss: Callable[..., Tensor], floats: list[Tensor], integers: list[Tensor]) -> Step:
    leaves = [x.detach().requires_grad_() for x in floats]
    return training_step(
        lambda *x: loss(*x, *integers).float(), leaves, floats[0].new_ones(()).float()
    )


def compare(
    options: Options, ours: Step, peer: Step, exact: Step, odd: Step
) -> tuple[float, float, dict[str, float]]:
    """Both times, as sums of kernel times since the peers wait for the GPU, and the details."""
    timer = options.timer
    time = timer.kernel_time(ours)
    details = {
        "error": largest_error(ours(), exact()),
        "MiB": timer.peak_memory(ours),
        "peer_MiB": timer.peak_memory(peer),
        "one_class_more": timer.kernel_time(odd) / time,
    }
    return time, timer.kernel_time(peer), details


def measure(options: Options, name: str, shape: Shape, dtype: str) -> list[Row]:
    from torchaudio.functional import rnnt_loss

    like = torch.empty(0, dtype=DTYPES[dtype], device=options.device)
    if name in SHAPES and options.device.type == "cpu":
        shape = -(-shape[0] // 8), *shape[1:]
    floats, integers = random_problem(shape, like)
    odd, odd_integers = with_one_class_more(floats), [integers[0] + 1, *integers[1:]]
    # torchaudio has no other dtypes.
    stock_dtype = like.dtype if dtype == "fp16" else torch.float

    def stock_loss(logits: Tensor, *integers: Tensor) -> Tensor:
        loss: Tensor = rnnt_loss(logits.to(stock_dtype), *integers)
        return loss

    def unfused(*arguments: Tensor) -> Tensor:
        return seqfuse.rnnt_loss(joiner(*arguments[:4]), *arguments[4:])  # type: ignore[arg-type]

    joint = compare(
        options,
        step_of(seqfuse.joint_rnnt_loss, floats, integers),
        step_of(lambda *x: stock_loss(joiner(*x[:4]), *x[4:]), floats, integers),
        step_of(seqfuse.joint_rnnt_loss, [x.double() for x in floats], integers),
        step_of(seqfuse.joint_rnnt_loss, odd, odd_integers),
    )
    joint[2]["unfused_us"] = options.timer.kernel_time(step_of(unfused, floats, integers))
    joint[2]["trained_us"] = options.timer.kernel_time(
        step_of(seqfuse.joint_rnnt_loss, trained_values(floats, integers), integers)
    )
    logits = joiner(*floats)
    alone = compare(
        options,
        step_of(seqfuse.rnnt_loss, [logits], integers),
        step_of(stock_loss, [logits], integers),
        step_of(seqfuse.rnnt_loss, [logits.double()], integers),
        step_of(seqfuse.rnnt_loss, [joiner(*odd)], odd_integers),
    )
    return [Row(f"{dtype} joint_rnnt_loss", name, *joint), Row(f"{dtype} rnnt_loss", name, *alone)]


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argument_parser(__doc__, FIELDS, SHAPES), argv)
    if not can_import("torchaudio"):
        return
    report = Report("transducer", options)
    for dtype in options.dtypes or ["fp16" if options.device.type == "cuda" else "fp32"]:
        for name, shape in options.shapes(SHAPES, draw_shape).items():
            for row in measure(options, name, shape, dtype):
                report.add(row)
    report.finish()


if __name__ == "__main__":
    main()
