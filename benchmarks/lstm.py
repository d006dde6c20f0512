"""seqfuse's LSTM, GRU or RNN against the stock one on cuDNN.

training, inference: GPU time, by CUDA-graph replay. lengths, packed: eager time on ragged batches,
which stock gets packed. streaming: eager time of one step. short: one and two steps with a state
and gradients, and a step of a loop beside the stock cell's. steps: our kernels' time a step.
fp32 means with TF32 unless --exact.
"""

import copy
import itertools
import random
from collections.abc import Sequence
from functools import partial

import torch

from harness import (
    DTYPES,
    Options,
    Report,
    Row,
    argument_parser,
    log_uniform,
    parse_options,
    relative_error,
)
from recurrent_case import CELLS, STREAMING, Case
from recurrent_shapes import (
    AUDIO_SHAPES,
    CUDNN_SHAPES,
    FIELDS,
    LARGE_SHAPES,
    SHAPES,
    LayerShape,
    shapes_in_the_mean,
)
from seqfuse import _plans

MODES = ["training", "inference", "ragged", "streaming", "short", "steps"]
CHECKED_STEPS = 100  # float64 is slow, so the check runs on the first frames
LOOPED_STEPS = 20
SHORT_SHAPES = [(32, 768, 1024), (64, 256, 256), (1024, 128, 128)]  # N, input, H
STEP_SHAPES = [
    (32, 64),
    (64, 64),
    (128, 64),
    (256, 8),
    (256, 64),
    (256, 128),
    (512, 32),
    (512, 64),
    (1024, 16),
    (1024, 64),
]
# Polling, within another card's multiprocessors and shared memory. The clocks stay this card's.
CARDS = {
    "a100": {"architecture": 80, "multiprocessors": 108, "shared_bytes": 164 * 1024},
    "l4": {"architecture": 80, "multiprocessors": 58, "shared_bytes": 100 * 1024},
    "t4": {"architecture": 75, "multiprocessors": 40, "shared_bytes": 64 * 1024},
}


def draw_shape(generator: random.Random) -> LayerShape:
    spread = partial(log_uniform, generator)
    sizes = spread(20, 400), spread(1, 512), spread(16, 1024), spread(32, 2500)
    return LayerShape(*sizes, generator.randint(1, 2), generator.randint(1, 2))


def draw_large_shape(generator: random.Random) -> LayerShape:
    """With at most 2^27 cells in a layer."""
    spread = partial(log_uniform, generator)
    batch, hidden, directions = spread(200, 8000), spread(40, 700), generator.randint(1, 2)
    steps = min(spread(12, 500), 2**27 // (batch * hidden * directions))
    return LayerShape(steps, batch, spread(8, 512), hidden, generator.randint(1, 2), directions)


def errors_beside_cudnn(case: Case) -> dict[str, float]:
    """Of the output and of `weight_hh_l0`'s gradient, against float64."""
    exact, x = copy.deepcopy(case.stock).double(), case.x.detach()[:CHECKED_STEPS]
    want = exact(x.double())[0]
    upstream = torch.randn_like(want).to(case.x.dtype)
    [want_gradient] = torch.autograd.grad(want, exact.get_parameter("weight_hh_l0"), upstream)
    errors = {}
    for prefix, layer in ("", case.ours), ("peer_", case.stock):
        got = layer(x)[0]
        [gradient] = torch.autograd.grad(got, layer.get_parameter("weight_hh_l0"), upstream)
        errors[f"{prefix}error"] = relative_error(got, want)
        errors[f"{prefix}grad_error"] = relative_error(gradient, want_gradient)
    return errors


def strategies_of(plans: Sequence[str]) -> str:
    """Those of the forward and the backward pass."""
    return "/".join(plan.split(": ")[-1].split()[0] for plan in (plans[0], plans[-1]))


def time_training(options: Options, case: Case, group: str, name: str) -> Row:
    ours, stock = case.equal_steps()
    details: dict[str, float | str | None] = dict(errors_beside_cudnn(case))
    with _plans.recorded() as plans:
        details["MiB"] = options.timer.peak_memory(ours)
    details["peer_MiB"] = options.timer.peak_memory(stock)
    details["plan"] = strategies_of(plans)
    if options.eager:
        details["eager"], details["peer_eager"] = map(options.timer.wall_time, (ours, stock))
    times = options.timer.graph_time(ours), options.timer.graph_time(stock)
    return Row(group, name, *times, details)


def time_shape(report: Report, options: Options, name: str, shape: LayerShape, dtype: str) -> None:
    case = Case.of(options.cell, shape, DTYPES[dtype], options.device, options.proj_size)
    kind = "" if options.large or name in shapes_in_the_mean(options.cell) else " (other)"
    if "training" in options.modes:
        report.add(time_training(options, case, f"{dtype} training{kind}", name))
    if "inference" in options.modes and (options.large or name not in CUDNN_SHAPES):
        ours, stock = map(options.timer.graph_time, case.inference_steps())
        report.add(Row(f"{dtype} inference{kind}", name, ours, stock))
    if "ragged" in options.modes and name not in CUDNN_SHAPES:
        lengths = shape.ragged_lengths()
        for mode, steps in ("lengths", case.ragged_steps), ("packed", case.packed_steps):
            our_step, stock_step = steps(lengths)
            gpu = {"gpu": options.timer.graph_time(our_step)} if mode == "lengths" else {}
            ours, stock = map(options.timer.wall_time, (our_step, stock_step))
            report.add(Row(f"{dtype} {mode}{kind}", name, ours, stock, gpu))


def print_steps(options: Options, dtype: str) -> None:
    """The persistent kernels alone."""
    steps = 512
    for hidden, batch in STEP_SHAPES:
        case = Case.of(
            options.cell, LayerShape(steps, batch, 8, hidden, 1, 1), DTYPES[dtype], options.device
        )
        with _plans.recorded() as plans:
            times = options.timer.kernel_times(case.equal_steps()[0])
        for way, plan in ("Forward", plans[0]), ("Backward", plans[1]):
            kernel = f"Solo{way}" if "solo" in plan else f"{way}Block"
            time = sum(time for name, time in times.items() if kernel in name)
            print(f"{time / steps:6.2f} µs a step  {plan}")


def time_streaming(report: Report, options: Options, dtype: str) -> None:
    for batch, hidden in STREAMING:
        case = Case.of(
            options.cell, LayerShape(1, batch, hidden, hidden, 1, 1), DTYPES[dtype], options.device
        )
        ours, stock = map(options.timer.wall_time, case.inference_steps(with_state=True))
        report.add(Row(f"{dtype} streaming", f"N={batch} H={hidden}", ours, stock))


def time_short(report: Report, options: Options, dtype: str) -> None:
    for steps, sizes in itertools.product((1, 2, LOOPED_STEPS), SHORT_SHAPES):
        case = Case.of(options.cell, LayerShape(steps, *sizes, 1, 1), DTYPES[dtype], options.device)
        ours, stock, cell = case.stateful_steps(1 if steps == LOOPED_STEPS else steps)
        name = ",".join(map(str, sizes))
        with _plans.recorded() as plans:
            ours()
        details = {"plan": strategies_of(plans)}
        if steps != LOOPED_STEPS:
            our_time, peer_time = map(options.timer.graph_time, (ours, stock))
            report.add(Row(f"{dtype} T={steps}", name, our_time, peer_time, details))
            continue
        for kind, time in ("eager", options.timer.wall_time), ("GPU", options.timer.graph_time):
            our_time, peer_time = (time(step) / steps for step in (ours, cell))
            report.add(Row(f"{dtype} looped, {kind}", name, our_time, peer_time, details))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__, FIELDS, SHAPES | AUDIO_SHAPES | CUDNN_SHAPES | LARGE_SHAPES)
    parser.add_argument("--cell", choices=CELLS, default="lstm")
    parser.add_argument("--modes", nargs="+", choices=MODES)
    parser.add_argument("--large", action="store_true", help="large batches, named or random")
    parser.add_argument("--eager", action="store_true", help="training's eager time as well")
    parser.add_argument("--exact", action="store_true", help="turn TF32 off")
    parser.add_argument("--proj-size", type=int, default=0)
    parser.add_argument("--card", choices=CARDS, help="plan within that card's resources")
    options = parse_options(parser, argv)
    if options.device.type != "cuda":
        parser.error("this script times a GPU; lstm_cpu.py times the CPU")
    if options.proj_size and options.cell != "lstm":
        parser.error("--proj-size needs --cell lstm")
    options.modes = options.modes or (["training", "inference"] if options.large else MODES)
    torch.backends.cudnn.allow_tf32 = not options.exact
    dtypes = options.dtypes or ["fp16", "bf16", "fp32"]
    named = shapes_in_the_mean(options.cell) | (CUDNN_SHAPES if options.cell == "lstm" else {})
    named, draw = (LARGE_SHAPES, draw_large_shape) if options.large else (named, draw_shape)
    report = Report(f"{options.cell}_large" if options.large else options.cell, options)
    planner = "rnn_tanh" if options.cell == "rnn" else options.cell
    with _plans.forced(planner, "", **CARDS.get(options.card, {})):
        for dtype in dtypes:
            if {"training", "inference", "ragged"} & set(options.modes):
                for name, shape in options.shapes(named, draw).items():
                    time_shape(report, options, name, LayerShape(*shape), dtype)
            if "streaming" in options.modes:
                time_streaming(report, options, dtype)
            if "short" in options.modes:
                time_short(report, options, dtype)
            if "steps" in options.modes:
                print_steps(options, dtype)
    report.finish()


if __name__ == "__main__":
    main()
