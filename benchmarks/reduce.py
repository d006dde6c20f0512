"""Times the reductions and gradient clipping beside eager PyTorch and torch.compile.

--shape reduces the middle axis of (A, R, C) with every op. --random also draws the rank, the axes,
the op and the dtype. `copy` is the share of copy bandwidth, for the fewest bytes that must move.
--large draws (A, R, C) of 64 to 400 MB, and its peer is that bandwidth.
"""

import math
import random
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise, product

import torch
from torch import Tensor
from torch.nn import functional

import seqfuse
from harness import (
    DTYPES,
    Options,
    Report,
    Row,
    Shape,
    Step,
    argument_parser,
    parse_options,
    relative_error,
)

Function = Callable[..., Tensor]


def stock_l2_loss(x: Tensor, dim: Shape | None = None) -> Tensor:
    return x.square().sum(dim) / 2


def _norms(order: float) -> tuple[Function, Function]:
    return partial(seqfuse.vector_norm, ord=order), partial(torch.linalg.vector_norm, ord=order)


OPS: dict[str, tuple[Function, Function]] = {
    "l2_loss": (seqfuse.l2_loss, stock_l2_loss),
    "sum": (seqfuse.sum, torch.sum),
    "mean": (seqfuse.mean, torch.mean),
    **{f"norm {order}": _norms(order) for order in (1, 2, math.inf)},
}
MSE_LOSS: tuple[Function, Function] = (seqfuse.mse_loss, functional.mse_loss)
MATRICES = {"64": (2**22, 64), "3": (2**24, 3), "1001": (2**18, 1001)}


def resnet50_shapes() -> list[Shape]:
    convolutions: list[Shape] = [(64, 3, 7, 7)]
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            convolutions += [
                (width, channels, 1, 1),
                (width, width, 3, 3),
                (4 * width, width, 1, 1),
            ]
            channels = 4 * width
    return [*convolutions, *2 * [shape[:1] for shape in convolutions], (1000, 2048), (1000,)]


LISTS: dict[str, list[Shape]] = {
    "resnet50": resnet50_shapes(),
    "vectors": [(4096,)] * 1000,
    "matrices": [(64, 64)] * 1000,
}


def training(function: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Step:
    upstream = torch.ones_like(function())
    return lambda: torch.autograd.grad(function(), leaves, upstream)


class Benchmark:
    def __init__(self, options: Options) -> None:
        self.options, self.timer, self.report = options, options.timer, Report("reduce", options)
        self.on_gpu = options.device.type == "cuda"
        self.compiles = False  # whether torch.compile is a peer of the case at hand

    @cached_property
    def bandwidth(self) -> float:
        return self.timer.copy_bandwidth()

    def values(self, shape: Shape, dtype: str) -> Tensor:
        return torch.randn(shape, dtype=DTYPES[dtype], device=self.options.device)

    def compare(
        self,
        group: str,
        case: str,
        functions: tuple[Function, Function],
        inputs: Sequence[Tensor],
        compiled: bool = False,
    ) -> None:
        """Adds a row for each peer. Inputs that require a gradient get one."""
        ours, stock = functions
        trains = inputs[0].requires_grad

        def time(function: Function) -> float:
            forward = partial(function, *inputs)
            return self.timer.device_time(training(forward, inputs) if trains else forward)

        with torch.no_grad():
            result = ours(*inputs)
            error = relative_error(result, stock(*(x.double() for x in inputs)))
        moved = sum(x.nbytes for x in inputs) * (3 if trains else 1) + result.nbytes
        our_time, stock_time = time(ours), time(stock)
        if not self.on_gpu:  # the side that goes first pays for the growth of malloc's heap
            our_time, stock_time = min(our_time, time(ours)), min(stock_time, time(stock))
        share = f"{moved / our_time / self.bandwidth:.1%}" if moved > 64e6 else None
        details: dict[str, float | str | None] = {"copy": share, "error": error}
        self.report.add(Row(group, case, our_time, stock_time, details))
        if self.compiles and compiled:
            torch.compiler.reset()
            peer = time(torch.compile(stock, dynamic=False))
            self.report.add(Row(f"{group}, compiled", case, our_time, peer))

    def whole(self, power: int, trains: bool) -> None:
        for dtype in self.options.dtypes or (["fp16"] if self.on_gpu else ["fp16", "bf16"]):
            x = self.values((2**power,), dtype).requires_grad_(trains)
            group = "L2 training" if trains else "L2 forward"
            self.compare(group, f"2^{power} {dtype}", OPS["l2_loss"], [x], compiled=True)

    def axis(self, shape: Shape, dim: int) -> None:
        shape = shape if self.on_gpu else (shape[0] // 16, shape[1])
        for dtype in self.options.dtypes or ["fp16"]:
            x = self.values(shape, dtype)
            for op in ("l2_loss", "sum"):
                ours, stock = (partial(function, dim=(dim,)) for function in OPS[op])
                case = f"{shape} {dim} {dtype}"
                self.compare(f"axis {op}", case, (ours, stock), [x], compiled=op == "l2_loss")

    def beside_eager(
        self,
        case: str,
        functions: tuple[Function, Function],
        inputs: Sequence[Tensor],
        trains: bool = True,
    ) -> None:
        self.compare("forward", case, functions, inputs)
        if trains:
            leaves = [x.requires_grad_() for x in inputs]
            self.compare("training", case, functions, leaves)

    def orders(self) -> None:
        for dtype, order, dim in product(self.options.dtypes or ["fp32"], (3, 0.3), (0, 1)):
            ours, stock = (partial(function, dim=dim) for function in _norms(order))
            x = self.values((2**16 if self.on_gpu else 2**12, 500), dtype)
            self.beside_eager(f"norm {order} {tuple(x.shape)} {dim} {dtype}", (ours, stock), [x])

    def transposed(self) -> None:
        for dtype in self.options.dtypes or ["fp32"]:
            x = self.values((2**15 if self.on_gpu else 2**11, 2000), dtype)
            case = f"mse_loss {tuple(x.shape)} transposed {dtype}"
            self.beside_eager(case, MSE_LOSS, [x, (x + 1).t().contiguous().t()])

    def clip(self, name: str) -> None:
        # A negative limit flips the gradients on every call, so no call can skip the scaling.
        limit = -1.0
        for dtype in self.options.dtypes or (["bf16"] if self.on_gpu else ["bf16", "fp32"]):
            parameters = [self.values(shape, dtype).requires_grad_() for shape in LISTS[name]]
            for parameter in parameters:
                parameter.grad = parameter.detach().clone()
            ours = partial(seqfuse.clip_grad_norm_, parameters, limit)
            stock = partial(torch.nn.utils.clip_grad_norm_, parameters, limit)
            exact = torch.cat([p.detach().double().flatten() for p in parameters]).norm()
            details = {"error": relative_error(ours(), exact)}
            case, wall, graph = f"{name} {dtype}", self.timer.wall_time, self.timer.graph_time
            # On the CPU, PyTorch's default is a loop, which may be the faster way.
            peer = min(wall(stock), wall(partial(stock, foreach=True)))
            self.report.add(Row("clip, eager", case, wall(ours), peer, details))
            if self.on_gpu:
                self.report.add(Row("clip", case, our_time := graph(ours), graph(stock)))
            if self.compiles:
                self.report.add(Row("clip, compiled", case, our_time, graph(torch.compile(stock))))

    def penalty(self, name: str) -> None:
        peers: dict[str, Function] = {
            "_foreach_norm": lambda xs: stock_l2_loss(torch.stack(torch._foreach_norm(xs))),
            "cat": lambda xs: stock_l2_loss(torch.cat([x.flatten() for x in xs])),
        }
        for dtype in self.options.dtypes or ["bf16"]:
            parameters = [self.values(shape, dtype).requires_grad_() for shape in LISTS[name]]
            exact = peers["cat"]([p.detach().double() for p in parameters])
            details = {"error": relative_error(seqfuse.l2_loss(parameters), exact)}
            ours = self.timer.wall_time(training(partial(seqfuse.l2_loss, parameters), parameters))
            for way, function in peers.items():
                peer = self.timer.wall_time(training(partial(function, parameters), parameters))
                self.report.add(Row(f"L2 of a list, {way}", f"{name} {dtype}", ours, peer, details))

    def one(self, op: str, shape: Shape, dim: Shape, dtype: str) -> None:
        inputs = [self.values(shape, dtype) + 1]
        if op == "mse_loss":
            inputs.append(self.values(shape, dtype))
            functions = MSE_LOSS
        else:
            functions = partial(OPS[op][0], dim=dim), partial(OPS[op][1], dim=dim)
        case = f"{op} {shape} {dim} {dtype}"
        # The gradient of a sum is a view.
        self.beside_eager(case, functions, inputs, trains=op not in ("sum", "mean"))

    def draw(self, generator: random.Random) -> tuple[str, Shape, Shape, str]:
        """Sizes are uniform in their logarithm, and so is the number of elements."""
        rank, power = generator.randint(1, 4), generator.uniform(6, 26 if self.on_gpu else 22)
        cuts = sorted([0, 1, *(generator.random() for _ in range(rank - 1))])
        shape = tuple(round(2 ** (power * (b - a))) for a, b in pairwise(cuts))
        dim = tuple(sorted(generator.sample(range(rank), generator.randint(1, max(rank - 1, 1)))))
        op = generator.choice([*OPS, "mse_loss"])
        return op, shape, dim, generator.choice(self.options.dtypes or list(DTYPES))

    def large(self, generator: random.Random) -> None:
        """Sizes are uniform in their logarithm. A third reduce the last axis, a sixth the first."""
        dtype = generator.choice(self.options.dtypes or list(DTYPES))
        count = int(2 ** generator.uniform(26, 28.6)) // DTYPES[dtype].itemsize
        rows = round(2 ** generator.uniform(1, generator.choice([12, 12, 22])))
        rest = -(-count // rows)
        some = min(round(2 ** generator.uniform(1, 12)), rest)
        columns = generator.choice([1, 1, rest, some, some, some])
        x = self.values((-(-rest // columns), rows, columns), dtype)
        step = partial(seqfuse.l2_loss, x, 1)
        copy = (x.nbytes + step().nbytes) / self.bandwidth
        case, details = f"{tuple(x.shape)} {dtype}", {"MB": x.nbytes / 1e6}
        self.report.add(Row("large", case, self.timer.device_time(step), copy, details))

    def named(self) -> dict[str, Callable[[], None]]:
        large = 28 if self.on_gpu else 24
        cases: dict[str, Callable[[], None]] = {
            "training": partial(self.whole, large, True),
            "forward": partial(self.whole, large, False),
            "small": partial(self.whole, 16, False),
        }
        for name, shape in MATRICES.items():
            cases[f"rows-{name}"] = partial(self.axis, shape, 1)
            cases[f"columns-{name}"] = partial(self.axis, shape, 0)
        cases |= {"orders": self.orders, "transposed": self.transposed}
        cases |= {f"clip-{name}": partial(self.clip, name) for name in ("resnet50", "vectors")}
        return cases | {f"penalty-{name}": partial(self.penalty, name) for name in LISTS}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__, "A,R,C")
    parser.add_argument(
        "--compile",
        nargs="*",
        default=["training"],
        metavar="NAME",
        help="these named cases also beside torch.compile",
    )
    parser.add_argument("--large", type=int, default=0, metavar="COUNT", help="so many of those")
    options = parse_options(parser, argv)
    benchmark = Benchmark(options)
    named, large = benchmark.named(), vars(options)["large"]
    if unknown := {*(options.only or []), *vars(options)["compile"]} - set(named):
        parser.error(f"no case is called {', '.join(unknown)}: choose from {', '.join(named)}")
    for name in options.only or ([] if options.shape or options.random or large else named):
        benchmark.compiles = benchmark.on_gpu and name in vars(options)["compile"]
        named[name]()
    for shape in options.shape:
        for op in OPS:
            for dtype in options.dtypes or ["fp16"]:
                benchmark.one(op, shape, (1,), dtype)
    generator = random.Random(options.seed)
    for _ in range(options.random):
        benchmark.one(*benchmark.draw(generator))
    for _ in range(large):
        benchmark.large(generator)
    benchmark.report.finish()


if __name__ == "__main__":
    main()
