"""seqfuse.scan against a loop over the same cell, forward and backward, with all gradients.

On a GPU the peer is the loop over the compiled cell, replayed as one CUDA graph. On the CPU it is
the plain loop. The cells get their input's product ready-made, as that is no part of a recurrence,
except Dreamer's, which has only one product. "lstm" is nn.LSTMCell, and its peer is seqfuse.LSTM.
Each row also has both eager times, of which the peer's is the plain loop's.
"""

import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import seqfuse
from harness import (
    DTYPES,
    Options,
    Report,
    Row,
    Shape,
    Step,
    argument_parser,
    log_uniform,
    parse_options,
)

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "cells"))
import cells

FIELDS = "T,N,H"
SHAPES: dict[str, Shape] = {
    "small": (200, 32, 256),
    "medium": (200, 32, 512),
    "batch": (64, 256, 512),
    "wide": (200, 8, 1024),
}
CELLS: dict[str, Callable[[int, int], Any]] = {
    "layer_norm": cells.LayerNormLSTM,
    "split_norm": cells.SplitNormLSTM,
    "dreamer": cells.DreamerGRU,
    "sligru": partial(cells.LiGRU, norm=True),
    "ligru": cells.LiGRU,
    "peephole": cells.PeepholeZoneoutLSTM,
    "entity": cells.EntityAwareLSTM,
    "slstm": cells.SLSTM,
    "lstm": nn.LSTMCell,
}


def draw_shape(generator: random.Random) -> Shape:
    size = partial(log_uniform, generator)
    return size(20, 300), size(1, 256), size(32, 1024)


def loop(cell: Any, inputs: Tensor, state: Any) -> tuple[Tensor, Any]:
    outputs = []
    for frame in inputs:
        state = cell(frame, state)
        outputs.append(state if isinstance(state, Tensor) else state[0])
    return torch.stack(outputs), state


def steps_of(kind: str, shape: Shape, like: Tensor) -> tuple[Step, Step, Step]:
    """Ours, the peer's, and the plain loop's."""
    steps, batch, hidden = shape
    cell, features = CELLS[kind](hidden, hidden).to(like), hidden
    if hasattr(cell, "input"):
        features, cell.input = cell.input.out_features, nn.Identity()
    cell.entities = torch.randn(batch, 8).to(like)
    cell.mask = (torch.rand(batch, hidden) > 0.2).to(like)
    inputs = torch.randn(steps, batch, features).to(like).requires_grad_()
    grad = torch.randn(steps, batch, hidden).to(like)
    # With a gradient, the first state needs no compilation of its own.
    states = [
        like.new_zeros(batch, hidden, requires_grad=True) for _ in range(getattr(cell, "states", 2))
    ]
    state = tuple(states) if len(states) > 1 else states[0]

    def step(module: nn.Module, run: Callable[[], Any]) -> Step:
        leaves = [inputs, *module.parameters()]
        return lambda: torch.autograd.grad(run()[0], leaves, grad)

    ours = step(cell, lambda: seqfuse.scan(cell, inputs, state))
    peer = plain = step(cell, lambda: loop(cell, inputs, state))
    if kind == "lstm":
        layer = seqfuse.LSTM(hidden, hidden).to(like)
        peer = plain = step(layer, lambda: layer(inputs))
    elif like.is_cuda:
        compiled = torch.compile(cell, dynamic=False)
        peer = step(cell, lambda: loop(compiled, inputs, state))
    return ours, peer, plain


def measure(options: Options, kind: str, name: str, shape: Shape, dtype: str) -> Row:
    like, timer = torch.empty(0, dtype=DTYPES[dtype], device=options.device), options.timer
    ours, peer, plain = steps_of(kind, shape, like)
    details = {}
    if like.is_cuda:
        torch.compiler.reset()  # or Dynamo would stop compiling after a few shapes
        details = {"eager_us": timer.wall_time(ours), "peer_eager_us": timer.wall_time(plain)}
    return Row(f"{dtype} {kind}", name, timer.device_time(ours), timer.device_time(peer), details)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__, FIELDS, SHAPES)
    parser.add_argument(
        "--cells", nargs="+", choices=CELLS, default=["layer_norm", "ligru", "lstm"]
    )
    options = parse_options(parser, argv)
    report = Report("scan", options)
    for dtype in options.dtypes or ["bf16" if options.device.type == "cuda" else "fp32"]:
        for kind in options.cells:
            for name, shape in options.shapes(SHAPES, draw_shape).items():
                report.add(measure(options, kind, name, shape, dtype))
    report.finish()


if __name__ == "__main__":
    main()
