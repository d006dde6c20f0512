"""seqfuse.LSTM against nn.LSTM on cuDNN.

training, inference: GPU time, by CUDA-graph replay. lengths, packed: eager time on ragged batches,
which stock gets packed. streaming: eager time of one step. steps: our kernels' time a step.
fp32 means with TF32 unless --exact.
"""

import copy
import random
from collections.abc import Sequence
from functools import partial

import torch

from harness import (
    DTYPES,
    NO_SLOWER,
    Options,
    Report,
    Row,
    argument_parser,
    log_uniform,
    parse_options,
    relative_error,
)
from lstm_case import STREAMING, Case
from lstm_shapes import CUDNN_SHAPES, FIELDS, SHAPES, LstmShape
from seqfuse import _plans

MODES = ["training", "inference", "ragged", "streaming", "steps"]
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
MEAN_GOALS = {"training": 4.0, "inference": 3.0, "lengths": 15.0, "packed": 15.0}
TRAINING_GOALS = dict.fromkeys(SHAPES, 2.0) | {"persistent": 1.5}
# Polling, within another card's multiprocessors and shared memory. The clocks stay this card's.
CARDS = {
    "a100": {"architecture": 80, "multiprocessors": 108, "shared_bytes": 164 * 1024},
    "l4": {"architecture": 80, "multiprocessors": 58, "shared_bytes": 100 * 1024},
}


def draw_shape(generator: random.Random) -> LstmShape:
    spread = partial(log_uniform, generator)
    sizes = spread(20, 400), spread(1, 512), spread(16, 1024), spread(32, 2500)
    return LstmShape(*sizes, generator.randint(1, 2), generator.randint(1, 2))


def errors_beside_cudnn(case: Case) -> dict[str, float]:
    """Of the output and of `weight_hh_l0`'s gradient, against float64."""
    exact = copy.deepcopy(case.stock).double()
    want = exact(case.x.detach().double())[0]
    upstream = torch.randn_like(want).to(case.x.dtype)
    [want_gradient] = torch.autograd.grad(want, exact.get_parameter("weight_hh_l0"), upstream)
    errors = {}
    for prefix, lstm in ("", case.ours), ("peer_", case.stock):
        got = lstm(case.x.detach())[0]
        [gradient] = torch.autograd.grad(got, lstm.get_parameter("weight_hh_l0"), upstream)
        errors[f"{prefix}error"] = relative_error(got, want)
        errors[f"{prefix}grad_error"] = relative_error(gradient, want_gradient)
    return errors


def time_training(options: Options, case: Case, group: str, name: str) -> Row:
    ours, stock = case.equal_steps()
    details: dict[str, float | str | None] = dict(errors_beside_cudnn(case))
    with _plans.recorded() as plans:
        details["MiB"] = options.timer.peak_memory(ours)
    details["peer_MiB"] = options.timer.peak_memory(stock)
    details["plan"] = "/".join(plan.split(": ")[-1].split()[0] for plan in (plans[0], plans[-1]))
    if options.eager:
        details["eager"], details["peer_eager"] = map(options.timer.wall_time, (ours, stock))
    times = options.timer.graph_time(ours), options.timer.graph_time(stock)
    return Row(group, name, *times, TRAINING_GOALS.get(name, NO_SLOWER), details)


def time_shape(report: Report, options: Options, name: str, shape: LstmShape, dtype: str) -> None:
    case = Case.of(shape, DTYPES[dtype], options.device, options.proj_size)
    kind = "" if name in SHAPES else " (other)"
    if "training" in options.modes:
        report.add(time_training(options, case, f"{dtype} training{kind}", name))
    if "inference" in options.modes and name not in CUDNN_SHAPES:
        ours, stock = map(options.timer.graph_time, case.inference_steps())
        report.add(Row(f"{dtype} inference{kind}", name, ours, stock, NO_SLOWER))
    if "ragged" in options.modes and name not in CUDNN_SHAPES:
        lengths = shape.ragged_lengths()
        for mode, steps in ("lengths", case.ragged_steps), ("packed", case.packed_steps):
            our_step, stock_step = steps(lengths)
            gpu = {"gpu": options.timer.graph_time(our_step)} if mode == "lengths" else {}
            ours, stock = map(options.timer.wall_time, (our_step, stock_step))
            report.add(Row(f"{dtype} {mode}{kind}", name, ours, stock, NO_SLOWER, gpu))


def print_steps(options: Options, dtype: str) -> None:
    """The persistent kernels alone."""
    steps = 512
    for hidden, batch in STEP_SHAPES:
        case = Case.of(LstmShape(steps, batch, 8, hidden, 1, 1), DTYPES[dtype], options.device)
        with _plans.recorded() as plans:
            times = options.timer.kernel_times(case.equal_steps()[0])
        for way, plan in ("Forward", plans[0]), ("Backward", plans[1]):
            kernel = f"Solo{way}" if "solo" in plan else f"{way}Block"
            time = sum(time for name, time in times.items() if kernel in name)
            print(f"{time / steps:6.2f} µs a step  {plan}")


def time_streaming(report: Report, options: Options, dtype: str) -> None:
    for batch, hidden in STREAMING:
        case = Case.of(LstmShape(1, batch, hidden, hidden, 1, 1), DTYPES[dtype], options.device)
        ours, stock = map(options.timer.wall_time, case.inference_steps(with_state=True))
        report.add(Row(f"{dtype} streaming", f"N={batch} H={hidden}", ours, stock, NO_SLOWER))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__, FIELDS, SHAPES | CUDNN_SHAPES)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--eager", action="store_true", help="training's eager time as well")
    parser.add_argument("--exact", action="store_true", help="turn TF32 off")
    parser.add_argument("--proj-size", type=int, default=0)
    parser.add_argument("--card", choices=CARDS, help="plan within that card's resources")
    options = parse_options(parser, argv)
    if options.device.type != "cuda":
        parser.error("this script times a GPU; lstm_cpu.py times the CPU")
    torch.backends.cudnn.allow_tf32 = not options.exact
    dtypes = options.dtypes or ["fp16", "bf16", "fp32"]
    report = Report("lstm", options)
    with _plans.forced("lstm", "", **CARDS.get(options.card, {})):
        for dtype in dtypes:
            if {"training", "inference", "ragged"} & set(options.modes):
                for name, shape in options.shapes(SHAPES | CUDNN_SHAPES, draw_shape).items():
                    time_shape(report, options, name, LstmShape(*shape), dtype)
            if "streaming" in options.modes:
                time_streaming(report, options, dtype)
            if "steps" in options.modes:
                print_steps(options, dtype)
    report.finish({f"{d} {mode}": goal for d in dtypes for mode, goal in MEAN_GOALS.items()})


if __name__ == "__main__":
    main()
