"""seqfuse.LSTM against nn.LSTM on the CPU, forward plus backward, at the same thread count.

The named shapes have their batch capped at 16, and are cut to 32 steps unless --full is given,
which takes a quarter of an hour on one core. Stock gets ragged batches packed.
"""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import seqfuse
from harness import (
    DTYPES,
    NO_SLOWER,
    Options,
    Report,
    Row,
    Step,
    argument_parser,
    parse_options,
    relative_error,
)
from lstm_shapes import FIELDS, SHAPES, LstmShape

MOST_BATCH = 16
QUICK_STEPS = 32
CHECKED_STEPS = 20  # float64 is slow, so the check runs on the first frames
LONG_SECONDS = 3  # stock's ragged steps can take minutes: one that is this long is timed once
MEAN_GOALS = {"fp32 equal": 1.3, "fp32 ragged": 5.0}
STREAMING = [(batch, hidden) for hidden in (64, 256, 1024) for batch in (1, 8, 32)]


def draw_shape(generator: random.Random) -> LstmShape:
    def spread(most: int, least: int = 1) -> int:
        return round(least * math.pow(most / least, generator.random()))

    sizes = spread(300), spread(64), spread(1024, 4), spread(768, 8)
    return LstmShape(*sizes, generator.randint(1, 2), generator.randint(1, 2))


@dataclass
class Case:
    """Both modules, with the same weights, and an input."""

    ours: seqfuse.LSTM
    stock: nn.LSTM
    x: torch.Tensor

    @classmethod
    def of(cls, shape: LstmShape, dtype: torch.dtype) -> "Case":
        sizes = shape.features, shape.hidden, shape.layers
        ours = seqfuse.LSTM(*sizes, bidirectional=shape.directions == 2, dtype=dtype)
        stock = nn.LSTM(*sizes, bidirectional=shape.directions == 2, dtype=dtype)
        stock.load_state_dict(ours.state_dict())
        x = torch.randn(shape.steps, shape.batch, shape.features, dtype=dtype, requires_grad=True)
        return cls(ours, stock, x)

    def error(self) -> float:
        """The largest among the output and the gradients, against float64."""
        x = self.x.detach()[:CHECKED_STEPS].requires_grad_()
        exact = {name: p.double() for name, p in self.stock.named_parameters()}
        exact_x = x.double()
        got = self.ours(x)[0]
        want = torch.func.functional_call(self.stock, exact, (exact_x,))[0]
        upstream = torch.randn_like(got)
        got_all = got, *torch.autograd.grad(got, [x, *self.ours.parameters()], upstream)
        want_all = want, *torch.autograd.grad(want, [exact_x, *exact.values()], upstream)
        return max(map(relative_error, got_all, want_all))

    def training_step(self, lstm: nn.LSTM, run: Callable[[], torch.Tensor], frames: int) -> Step:
        width = lstm.hidden_size * (1 + lstm.bidirectional)
        upstream = torch.randn(frames * width, dtype=self.x.dtype)
        leaves = [self.x, *lstm.parameters()]
        return lambda: torch.autograd.grad(run().flatten(), leaves, upstream)

    def equal_steps(self) -> tuple[Step, Step]:
        frames = self.x.shape[0] * self.x.shape[1]
        return (
            self.training_step(self.ours, lambda: self.ours(self.x)[0], frames),
            self.training_step(self.stock, lambda: self.stock(self.x)[0], frames),
        )

    def ragged_steps(self, lengths: torch.Tensor) -> tuple[Step, Step]:
        def run_stock() -> torch.Tensor:
            output = self.stock(pack_padded_sequence(self.x, lengths, enforce_sorted=False))[0]
            data: torch.Tensor = output.data
            return data

        frames = self.x.shape[0] * self.x.shape[1]
        return (
            self.training_step(self.ours, lambda: self.ours(self.x, lengths=lengths)[0], frames),
            self.training_step(self.stock, run_stock, int(lengths.sum())),
        )

    def inference_steps(self, *, with_state: bool = False) -> tuple[Step, Step]:
        with torch.no_grad():
            state = self.ours(self.x)[1] if with_state else None
        return (
            torch.no_grad()(lambda: self.ours(self.x, state)),
            torch.no_grad()(lambda: self.stock(self.x, state)),
        )


def wall_time(options: Options, step: Step) -> float:
    start = time.perf_counter()
    step()
    seconds = time.perf_counter() - start
    return seconds * 1e6 if seconds > LONG_SECONDS else options.timer.wall_time(step)


def time_shape(report: Report, options: Options, name: str, shape: LstmShape, dtype: str) -> None:
    torch.manual_seed(options.seed)
    case = Case.of(shape, DTYPES[dtype])
    lengths = shape.ragged_lengths()
    for mode in options.modes:
        if mode == "equal":
            ours, stock = map(options.timer.wall_time, case.equal_steps())
            details = {"error": case.error(), "GFLOP/s": shape.training_flops() / ours / 1e3}
            report.add(Row(f"{dtype} equal", name, ours, stock, NO_SLOWER, details))
        elif mode != "streaming":
            steps = case.ragged_steps(lengths) if mode == "ragged" else case.inference_steps()
            ours, stock = (wall_time(options, step) for step in steps)
            report.add(Row(f"{dtype} {mode}", name, ours, stock, NO_SLOWER))


def time_streaming(report: Report, options: Options, dtype: str) -> None:
    for batch, hidden in STREAMING:
        case = Case.of(LstmShape(1, batch, hidden, hidden, 1, 1), DTYPES[dtype])
        ours, stock = map(options.timer.wall_time, case.inference_steps(with_state=True))
        report.add(Row(f"{dtype} streaming", f"N={batch} H={hidden}", ours, stock, NO_SLOWER))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__, FIELDS)
    modes = ["equal", "ragged", "inference", "streaming"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--full", action="store_true", help="the named shapes at their full length")
    parser.set_defaults(device="cpu")
    options = parse_options(parser, argv)
    if options.device.type != "cpu":
        parser.error("this script times the CPU; lstm.py times a GPU")
    named = {
        name: shape._replace(
            steps=shape.steps if options.full else QUICK_STEPS,
            batch=min(shape.batch, MOST_BATCH),
        )
        for name, shape in SHAPES.items()
    }
    report = Report("lstm_cpu", options)
    for dtype in options.dtypes or ["fp32"]:
        if options.modes != ["streaming"]:
            for name, shape in options.shapes(named, draw_shape).items():
                time_shape(report, options, name, LstmShape(*shape), dtype)
        if "streaming" in options.modes:
            time_streaming(report, options, dtype)
    report.finish(MEAN_GOALS if options.full else None)


if __name__ == "__main__":
    main()
