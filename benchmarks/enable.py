"""Stock modules with `seqfuse.enable()`, in eager time, forward plus backward.

The peer is seqfuse's own module, but for loops over a cell and for calls that go to stock, where it
is stock PyTorch. On a GPU, `gpu_us` and `peer_gpu_us` are GPU time. On the CPU, the named layers
are cut to 32 steps of at most 16 sequences.
"""

import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import seqfuse
from harness import DTYPES, Options, Report, Row, Step, Timer, argument_parser, parse_options
from lstm_cpu import MOST_BATCH, QUICK_STEPS, draw_shape
from recurrent_case import Case, training_step
from recurrent_shapes import FIELDS, SHAPES, LayerShape

LOOPS = [
    LayerShape(20, *sizes, 1, 1) for sizes in [(32, 768, 1024), (64, 256, 256), (1024, 128, 128)]
]
CALLS = 200  # of an operator that goes to stock, in one sample


def in_turns(
    measure: Callable[[Step], float], rounds: int, step: Step, peer: Step
) -> tuple[float, float]:
    """The times of `step` when enabled and of `peer` when not."""
    times: tuple[list[float], list[float]] = [], []
    for _ in range(rounds):
        seqfuse.enable()
        times[0].append(measure(step))
        seqfuse.disable()
        times[1].append(measure(peer))
    return statistics.median(times[0]), statistics.median(times[1])


def eager_times(options: Options, step: Step, peer: Step) -> tuple[float, float]:
    """The turns are short, because a host's speed drifts."""
    return in_turns(Timer(options.device, repeats=3).wall_time, options.repeats, step, peer)


def autocast_steps(case: Case) -> Iterator[Step]:
    for layer in case.ours, case.stock:
        run = torch.autocast(case.x.device.type, torch.bfloat16)(partial(output_of, layer, case.x))
        yield training_step(layer, case.x, run)


def output_of(layer: nn.RNNBase, x: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = layer(x)[0]
    return output.float()


def converted_and_stock(module: nn.Module, x: torch.Tensor, *rest: object) -> tuple[Step, Step]:
    upstream = torch.randn_like(module(x.requires_grad_(), *rest))

    def step(module: nn.Module) -> object:
        return torch.autograd.grad(module(x, *rest), [x, *module.parameters()], upstream)

    return partial(step, seqfuse.convert(copy.deepcopy(module))), partial(step, module)


def other_modules(like: torch.Tensor) -> Iterator[tuple[str, tuple[Step, Step]]]:
    def randn(*size: int) -> torch.Tensor:
        return torch.randn(size).to(like)

    batch = 32 if like.is_cuda else 8
    targets = torch.randint(1, 128, (batch, 60), device=like.device)
    lengths = torch.full((batch,), 400), torch.full((batch,), 60)
    scores = randn(400, batch, 128).float().log_softmax(2)
    yield "CTCLoss", converted_and_stock(nn.CTCLoss(), scores, targets, *lengths)
    if like.is_cuda:
        steps = converted_and_stock(nn.CTCLoss(), scores, targets.cpu(), *lengths)
        yield "CTCLoss, host targets", steps
    conv = nn.Conv1d(512, 512, 31, padding=15, groups=512).to(like)
    yield "Conv1d", converted_and_stock(conv, randn(batch, 500, 512).transpose(1, 2))
    yield "MaxPool2d", converted_and_stock(nn.MaxPool2d(2), randn(batch, 32, 48, 400))


def declined_calls(device: torch.device) -> dict[str, Callable[[], object]]:
    images, weight = torch.randn(1, 2, 3, 3, device=device), torch.randn(2, 2, 3, 3, device=device)
    return {
        "conv2d": partial(F.conv2d, images, weight),
        "max_pool2d, empty": partial(F.max_pool2d, images[:0], 2),
    }


def repeat(call: Callable[[], object]) -> None:
    for _ in range(CALLS):
        call()


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argument_parser(__doc__, FIELDS, SHAPES), argv)
    device, is_custom = options.device, bool(options.shape or options.random or options.only)
    named = (
        SHAPES
        if device.type == "cuda"
        else {
            name: shape._replace(steps=QUICK_STEPS, batch=min(shape.batch, MOST_BATCH))
            for name, shape in SHAPES.items()
        }
    )
    shapes = options.shapes(named, draw_shape)
    report = Report("enable", options)

    def add(group: str, name: str, peer: Step, step: Step, *, waits: bool = False) -> None:
        times, details = eager_times(options, step, peer), {}
        if device.type == "cuda":
            gpu_time = options.timer.kernel_time if waits else options.timer.graph_time
            details["gpu_us"], details["peer_gpu_us"] = in_turns(gpu_time, 1, step, peer)
        report.add(Row(group, name, *times, details))

    for dtype in options.dtypes or ["fp16" if device.type == "cuda" else "fp32"]:
        for cell in ("lstm", "gru"):
            for name, shape in shapes.items():
                steps = Case.of(cell, LayerShape(*shape), DTYPES[dtype], device).equal_steps()
                add(f"{dtype} {cell}, over ours", name, *steps)
            for shape in [] if is_custom else LOOPS:
                loop = Case.of(cell, shape, DTYPES[dtype], device).stateful_steps(1)[2]
                add(f"{dtype} {cell} cell loop", ",".join(map(str, shape[:4])), loop, loop)
        like = torch.empty(0, dtype=DTYPES[dtype], device=device)
        for name, steps in [] if is_custom else other_modules(like):
            add(f"{dtype} others, over ours", name, *steps, waits=name.startswith("CTC"))
    for name, shape in shapes.items() if device.type == "cuda" else ():
        case = Case.of("lstm", LayerShape(*shape), torch.float32, device)
        add("autocast lstm, over ours", name, *autocast_steps(case))
    for name, call in {} if is_custom else declined_calls(device).items():
        ours, peer = (time / CALLS for time in eager_times(options, *[partial(repeat, call)] * 2))
        report.add(Row("goes to stock", name, ours, peer, {"extra_us": ours - peer}))
    report.finish()


if __name__ == "__main__":
    main()
