"""Refits the constants with which the recurrent layers choose their plans on a GPU.

`measure FILE` times the likely plans of many layers on the GPU at hand. `fit FILE` needs no GPU:
it fits the planner's own formulas to those times, and rewrites the constants' source file. Rebuild
seqfuse afterwards.
"""

import argparse
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch

import seqfuse
from harness import Step, geometric_mean, log_uniform
from recurrent_shapes import AUDIO_SHAPES, LARGE_SHAPES, SHAPES
from seqfuse import _plans

SOURCE = Path(__file__).resolve().parents[1] / "csrc/cuda/recurrent/fitted_plan_costs.cpp"
NUMBER = re.compile(r"(?<![\w.])\d[\d.]*(?:e[-+]?\d+)?")
CELLS = {
    "lstm": seqfuse.LSTM,
    "gru": seqfuse.GRU,
    "rnn_tanh": seqfuse.RNN,
    "rnn_relu": partial(seqfuse.RNN, nonlinearity="relu"),
}
ARITHMETICS = [("float16", 1), ("bfloat16", 1), ("float32", 1)] * 3
ARITHMETICS += [("float32", 1), ("float32", 0), ("float32", 0), ("float64", 0)]
CHOICES = [
    *["solo", "fused", "stepwise", "single", "direct grouped 0", "direct grouped 1"],
    *(
        f"{exchange} units {units} {tiling}"
        for exchange in ("cluster", "polled")
        for units in (16, 24, 32, 48)
        for tiling in [f"tiles {n}" for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)]
        + [f"members {n}" for n in (1, 2, 4, 6)]
    ),
    *(
        f"throughput members {members} tiles {tiles} fused_input {fuses}"
        for members, tiles, fuses in itertools.product((16, 24, 32), (1, 2), (0, 1))
    ),
    *(f"streamed members {members}" for members in (16, 32, 64)),
]
MOST_PLANS = 9  # of one pass
LONGEST_PASS = 2500  # µs
WEIGHT_OF_LEVEL, WEIGHT_OF_OLD = 0.4, 0.15  # in the fit, beside that of ranking a pass's plans


class Layer(NamedTuple):
    cell: str
    dtype: str
    allows_tf32: int
    steps: int
    batch: int
    features: int
    hidden: int
    directions: int

    def problem(self, way: str) -> str:
        return " ".join(map(str, [self.cell, way, *self[1:]]))


def split_source() -> tuple[str, str]:
    """What comes before the constants, and the rest."""
    head, mark, table = SOURCE.read_text(encoding="utf-8").partition("kCosts{")
    return head + mark, table


def read_constants() -> list[float]:
    return [float(number) for number in NUMBER.findall(split_source()[1])]


def draw_layer(generator: Random) -> Layer:
    spread = partial(log_uniform, generator)
    batch, hidden, directions = spread(1, 8192), 8 * spread(3, 300), generator.randint(1, 2)
    many = min(max(10**7 // (batch * hidden * directions), 16), spread(40, 300))
    steps = generator.choice([1, generator.randint(1, 4), *[many] * 4])
    sizes = steps, batch, 8 * spread(2, 128), hidden, directions
    return Layer(generator.choice(list(CELLS)), *generator.choice(ARITHMETICS), *sizes)


def named_layers() -> Iterator[Layer]:
    """Those of real models, which the benchmarks time too."""
    shapes = [*SHAPES.values(), *AUDIO_SHAPES.values(), *LARGE_SHAPES.values()]
    for cell, dtype, shape in itertools.product(CELLS, ["float16", "float32"], shapes):
        sizes = min(shape.steps, 200), shape.batch, shape.features, shape.hidden, shape.directions
        yield Layer(cell, dtype, 1, *sizes)


def likely_choices(layer: Layer, way: str, device: list[int]) -> list[str]:
    """The best plan of each strategy, and others that come near the best of all."""
    choices = [choice for choice in CHOICES if "direct" not in choice or layer.steps <= 4]
    cases = [f"{layer.problem(way)} {choice}" for choice in choices]
    plans, times = torch.ops.seqfuse._estimate_recurrent(cases, device, read_constants())
    ranked = sorted(zip(times, choices, plans, strict=True))
    distinct: dict[str, str] = {}
    for time, choice, plan in ranked:
        is_new = not any(
            other.split()[0] == choice.split()[0] != "direct" for other in distinct.values()
        )
        is_near = time < (4 if is_new else 1.7) * ranked[0][0] < 4 * LONGEST_PASS
        if is_near and (is_new or len(distinct) < MOST_PLANS) and time < 3 * LONGEST_PASS:
            distinct.setdefault(plan, f"{choice} scaled {int('scaled' in plan)}")
    choices = list(distinct.values())
    if layer.dtype == "float32" and layer.allows_tf32:
        can_scale = [choice for choice in choices if choice.startswith("stepwise")]
        can_scale += choices[:1] if way == "backward" and layer.steps > 4 else []
        choices += {f"{choice[:-1]}{1 - int(choice[-1])}": None for choice in can_scale}
    return choices


def gpu_time(step: Step, launches: int) -> float:
    """The GPU first sleeps until the host has queued all the step's launches."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    for doublings in range(8):
        torch.cuda.synchronize()
        torch.cuda._sleep(2000 * (1000 + 30 * launches) << doublings)
        start.record()
        step()
        end.record()
        if not start.query():
            break
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def time_layer(layer: Layer, device: list[int]) -> Iterator[tuple[str, str, float]]:
    torch.backends.cudnn.allow_tf32 = bool(layer.allows_tf32)
    like = {"device": "cuda", "dtype": getattr(torch, layer.dtype)}
    both = layer.directions == 2
    module = CELLS[layer.cell](layer.features, layer.hidden, bidirectional=both, **like)  # type: ignore[operator]
    x = torch.randn(layer.steps, layer.batch, layer.features, **like, requires_grad=True)
    h_0 = torch.rand(layer.directions, layer.batch, layer.hidden, **like, requires_grad=True)
    forward = partial(module, x, (h_0, h_0.detach()) if layer.cell == "lstm" else h_0)
    output, leaves = forward()[0], [x, h_0, *module.parameters()]
    upstream = torch.randn_like(output)
    backward = partial(torch.autograd.grad, output, leaves, upstream, retain_graph=True)
    for way, step in ("forward", forward), ("backward", backward):
        for choice in likely_choices(layer, way, device):
            strategy, *words = choice.split()
            values = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            launches = layer.steps * {"fused": 1, "stepwise": 2 + values["scaled"]}.get(strategy, 0)
            with _plans.forced(layer.cell, strategy, **values):
                yield layer.problem(way), choice, gpu_time(step, launches)


def measure(file: Path, layers: int, seed: int) -> None:
    generator, device = Random(seed), torch.ops.seqfuse._describe_device()
    with file.open("w", encoding="utf-8", buffering=1) as lines:
        print(json.dumps([torch.cuda.get_device_name(), device]), file=lines)
        for layer in [*named_layers(), *(draw_layer(generator) for _ in range(layers))]:
            for sample in time_layer(layer, device):
                print(json.dumps(sample), file=lines)


class Samples:
    """Measured plans, and how far the planner's estimates are from their times."""

    def __init__(self, device: list[int], samples: Sequence[tuple[str, str, float]]) -> None:
        self.device = device
        self.cases = [f"{problem} {choice}" for problem, choice, _ in samples]
        self.times = torch.tensor([time for *_, time in samples], dtype=torch.float64)
        passes = defaultdict(list)
        for index, (problem, *_) in enumerate(samples):
            passes[problem].append(index)
        self.passes = list(passes.values())

    def estimates(
        self, constants: torch.Tensor, which: Sequence[int] | None = None
    ) -> torch.Tensor:
        """In logarithms."""
        cases = self.cases if which is None else [self.cases[index] for index in which]
        times = torch.ops.seqfuse._estimate_recurrent(cases, self.device, constants.tolist())[1]
        return torch.tensor(times, dtype=torch.float64).clamp(min=0.1).log()

    def for_ranking(self, errors: torch.Tensor) -> torch.Tensor:
        """What all plans of a pass have in common matters less."""
        errors = errors.clone()
        for plans in self.passes:
            errors[plans] -= (1 - WEIGHT_OF_LEVEL) * errors[plans].mean(0)
        return errors

    def report(self, constants: torch.Tensor) -> str:
        estimates = self.estimates(constants)
        ratios = [
            float(self.times[plans][estimates[plans].argmin()] / self.times[plans].min())
            for plans in self.passes
        ]
        return (
            f"the chosen plan takes {geometric_mean(ratios) - 1:.1%} longer than the best in the "
            f"mean, and {max(ratios) - 1:.0%} at most"
        )


def fit_constants(samples: Samples, old: torch.Tensor, rounds: int = 6) -> torch.Tensor:
    """Gauss-Newton steps that discount outliers, and that stay near `old` where samples are few."""
    scales, constants = old + 0.05, old.clone()
    affected = [torch.arange(len(samples.cases))] * len(old)
    for _ in range(rounds):
        estimates = samples.estimates(constants)
        slopes = torch.zeros(len(estimates), len(old), dtype=torch.float64)
        for index, rows in enumerate(affected):
            nudged = constants.clone()
            nudged[index] += 1e-3 * scales[index]
            slopes[rows, index] = (
                samples.estimates(nudged, rows.tolist()) - estimates[rows]
            ) / 1e-3
            affected[index] = slopes[:, index].nonzero()[:, 0]
        errors = samples.for_ranking(samples.times.log() - estimates)
        weights = (1 + (errors / 0.1).square()).rsqrt()
        slopes = samples.for_ranking(slopes) * weights[:, None]
        stays = WEIGHT_OF_OLD * torch.eye(len(old), dtype=torch.float64)
        wanted = torch.cat([errors * weights, stays @ ((old - constants) / scales)])
        change = torch.linalg.lstsq(torch.cat([slopes, stays]), wanted[:, None]).solution[:, 0]
        constants = (constants + 0.7 * change * scales).clamp(min=0)
    return constants


def fit(file: Path) -> None:
    (card, device), *rows = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    passes = [list(plans) for _, plans in itertools.groupby(rows, lambda row: row[0])]
    unseen = Samples(device, [row for plans in passes[::5] for row in plans])
    fitted = Samples(device, [row for i, plans in enumerate(passes) if i % 5 for row in plans])
    old = torch.tensor(read_constants(), dtype=torch.float64)
    new = fit_constants(fitted, old)
    print(f"On {len(unseen.passes)} passes that the fit has not seen, of {len(passes)},")
    print(f"  before: {unseen.report(old)}\n  after: {unseen.report(new)}")
    head, table = split_source()
    numbers = iter(new.tolist())
    table = NUMBER.sub(lambda _: f"{round(next(numbers), 5):.3g}", table)
    SOURCE.write_text(re.sub(r"NVIDIA [^.]*", card, head) + table, encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("file", type=Path, help="of the measurements")
    parser.add_argument("--layers", type=int, default=600, help="how many random ones to measure")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if options.action == "measure":
        measure(options.file, options.layers, options.seed)
    else:
        fit(options.file)


if __name__ == "__main__":
    main()
