"""The plain loop in float64, which seqfuse.scan has to equal, and cells to try it on."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn

import seqfuse
from seqfuse import _plans

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def as_tuple(given):
    return (given,) if isinstance(given, torch.Tensor) else tuple(given)


def loop(cell, inputs, state, lengths=None, resets=None, reverse=False):
    steps, batch = inputs.shape[:2]
    lengths = torch.as_tensor([steps] * batch if lengths is None else lengths, device=inputs.device)
    states, outputs = as_tuple(state), [None] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        edge, has_frame = t + reverse, (t < lengths)[:, None]
        if resets is not None and edge < steps:
            states = [s.masked_fill((resets[edge] & (edge < lengths))[:, None], 0) for s in states]
        after = as_tuple(cell(inputs[t], tuple(states) if isinstance(state, tuple) else states[0]))
        states = [new.where(has_frame, old) for new, old in zip(after, states, strict=True)]
        outputs[t] = after[0].where(has_frame, 0)
    return torch.stack(outputs), tuple(states)


def results_of(run, cell, inputs, states, **options):
    """The outputs, the last states, and every gradient."""
    leaves = [x.detach().requires_grad_() for x in (inputs, *states)]
    output, last = run(cell, leaves[0], tuple(leaves[1:]) if states[1:] else leaves[1], **options)
    values, generator = [output, *as_tuple(last)], torch.Generator().manual_seed(1)
    seeds = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in values]
    pairs = [(x, seed) for x, seed in zip(values, seeds, strict=True) if x.requires_grad]
    leaves += [p for p in cell.parameters() if p.requires_grad]
    ends, seeds = zip(*pairs, strict=True)
    return values + list(torch.autograd.grad(ends, leaves, seeds, materialize_grads=True))


def assert_equals_loop(cell, inputs, states, *, fused=True, tolerance=None, **options):
    """Returns the plan."""
    exact = [x.double() for x in (inputs, *states)]
    want = results_of(loop, copy.deepcopy(cell).double(), exact[0], exact[1:], **options)
    with _plans.recorded() as plans:
        got = results_of(seqfuse.scan, cell, inputs, states, **options)
    (plan,) = [plan for plan in plans if plan.startswith("scan")]
    assert plan.startswith("scan: fused") == fused, plan
    # A gradient that is zero in theory is rounding error in practice, so each has a floor.
    floor = 1e-2 * max(x.square().mean().sqrt().item() for x in want) or 1

    def errors(results):
        return [
            (x.double() - right).norm().item() / max(right.norm().item(), floor * x.numel() ** 0.5)
            for x, right in zip(results, want, strict=True)
        ]

    limit = tolerance or TOLERANCES[inputs.dtype]
    if inputs.element_size() == 2:  # a norm magnifies the rounding of its input
        limit = max(limit, *errors(results_of(loop, cell, inputs, states, **options)))
    assert all(error <= limit for error in errors(got)), (errors(got), limit, plan)
    return plan


class Cell(nn.Module):
    """Of a function `step(self, x, *states)`, with `parts` as attributes. A tuple is the shape of
    a parameter."""

    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            is_shape = isinstance(part, tuple)
            setattr(
                self, name, nn.Parameter(torch.randn(part) * part[0] ** -0.5) if is_shape else part
            )

    def forward(self, x, state):
        return self.step(self, x, *as_tuple(state))


SMOOTH = [torch.tanh, torch.sigmoid, F.silu, F.gelu, F.softplus, F.softsign, torch.sin, F.mish]
SMOOTH += [F.logsigmoid, F.elu, torch.erf, torch.atan, lambda x: (x * x + 1).log()]
KINKED = [F.relu, F.leaky_relu, F.hardtanh, F.hardsigmoid, torch.abs, lambda x: x.clamp(-0.5, 0.7)]


class RandomCell(nn.Module):
    """A few random operations, each on earlier results. Kinks suit only wide dtypes, since rounding
    may put a value on their other side."""

    def __init__(self, seed, features, hidden, batch, kinks=True):
        super().__init__()
        draw = random.Random(seed)
        self.states, self.hidden = draw.randint(1, 3), hidden
        self.rows = nn.Parameter(torch.randn(batch, hidden))
        self.gain = nn.Parameter(torch.randn(hidden))
        self.input, self.layers, self.plan = nn.Linear(features, hidden), nn.ModuleList(), []
        known = self.states + 3
        kinds = ["unary", "mix", "multiply", "scale", "norm", "gates", "joined", "choose"]
        for kind in ["gates", *draw.choices(kinds[: None if kinks else -1], k=draw.randint(2, 7))]:
            count = draw.randint(1, 5) if kind in ("gates", "joined") else 1
            columns = 2 * hidden + features if kind == "joined" else hidden
            self.layers.append(nn.Linear(columns, count * hidden, bias=draw.random() < 0.5))
            operands = [draw.choice([known - 1, draw.randrange(known)]) for _ in range(3)]
            unary = draw.choice(SMOOTH + KINKED if kinks else SMOOTH)
            self.plan.append((kind, operands, unary, draw.randrange(4)))
            known += count
        self.results = [known - 1 - i for i in range(self.states)]

    def normalise(self, x, variant):
        if variant == 0:
            return F.layer_norm(x, x.shape[1:], eps=0.1)
        if variant == 1:
            return F.rms_norm(x, x.shape[1:], eps=0.1)
        if variant == 2:
            return (x - x.mean(1, keepdim=True)) / (x.var(-1, keepdim=True) + 0.1).sqrt()
        return x.softmax(1) + x.pow(2).mean(-1).unsqueeze(1).tanh()

    def forward(self, x, state):
        states = as_tuple(state)
        values = [self.rows, self.gain.expand_as(self.rows), self.input(x), *states]
        for (kind, operands, unary, variant), layer in zip(self.plan, self.layers, strict=True):
            a, b, c = (values[i] for i in operands)
            if kind in ("gates", "joined"):
                sums = layer(a if kind == "gates" else torch.cat([a, x, b], 1))
                values += (self.normalise(sums, 0) if variant == 0 else sums).split(self.hidden, 1)
            elif kind == "norm":
                values.append(self.normalise(a, variant) * self.gain)
            elif kind == "mix":
                values.append(torch.lerp(a, b.to(a.dtype), c.sigmoid().to(a.dtype)))
            elif kind == "choose":
                values.append(torch.where(a > 0.1, b, torch.maximum(c, 0.5 * a)))
            else:
                values.append(
                    {"unary": unary(a), "multiply": a * b.tanh(), "scale": 1 - a / 3 + b}[kind]
                )
        after = [
            (values[i] + 0.5 * old).tanh() for i, old in zip(self.results, states, strict=True)
        ]
        return tuple(after) if self.states > 1 else after[0]
