"""Float64 oracles and random problems for the CTC family."""

import itertools
import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import seqfuse

GRADIENT_ERRORS = {torch.half: 1e-3, torch.bfloat16: 4e-3, torch.float: 1e-5, torch.double: 1e-10}


def random_problem(device, steps, batch, classes, labels, dtype=torch.float32, blank=0, scale=1.0):
    """Logits, padded targets and both lengths. Only the first sample has the full sizes."""
    logits = (scale * torch.randn(steps, batch, classes)).to(dtype)
    targets = (blank + torch.randint(1, max(classes, 2), (batch, labels))) % max(classes, 2)
    frames = torch.randint(steps // 2, steps + 1, (batch,))
    counts = torch.randint(0, labels + 1, (batch,))
    frames[:1], counts[:1] = steps, labels
    targets[torch.arange(labels) >= counts[:, None]] = -100
    return tuple(tensor.to(device) for tensor in (logits, targets, frames, counts))


def loss_and_gradient(logits, *arguments, **options):
    logits = logits.detach().requires_grad_()
    loss = seqfuse.ctc_loss(logits, *arguments, **options)
    return loss.detach(), torch.autograd.grad(loss.sum(), logits)[0]


def stock_loss_and_gradient(logits, targets, frames, counts, blank=0, reduction="mean"):
    """In float64 on the CPU, with zero_infinity."""
    logits = logits.detach().cpu().double().requires_grad_()
    integers = targets.cpu().clamp_min(0), frames.cpu(), counts.cpu()
    loss = F.ctc_loss(logits.log_softmax(2), *integers, blank, reduction, zero_infinity=True)
    return loss.detach(), torch.autograd.grad(loss.sum(), logits)[0]


def check_against_stock(problem, blank=0, reduction="sum"):
    dtype = problem[0].dtype
    loss, gradient = loss_and_gradient(*problem, blank, reduction, zero_infinity=True)
    want_loss, want_gradient = stock_loss_and_gradient(*problem, blank, reduction)
    assert (loss.dtype, gradient.dtype) == (torch.promote_types(dtype, torch.float), dtype)
    error = 1e-12 if dtype == torch.double else 1e-6
    torch.testing.assert_close(loss.cpu().double(), want_loss, rtol=error, atol=error)
    # A gradient near 0 is the difference of two numbers near 1, and has their rounding.
    allowed = GRADIENT_ERRORS[dtype] * max(want_gradient.norm(), 0.02)
    assert (gradient.cpu() - want_gradient).norm() < allowed


def collapse(path, blank):
    return tuple(token for token, _ in itertools.groupby(path) if token != blank)


def spans(path, frame_scores, blank):
    """Each token's start, end and confidence, as three lists."""
    starts, ends, confidences, start = [], [], [], 0
    for token, run in itertools.groupby(path):
        end = start + len(list(run))
        if token != blank:
            starts.append(start)
            ends.append(end)
            confidences.append(sum(map(math.exp, frame_scores[start:end])) / (end - start))
        start = end
    return starts, ends, confidences


def all_paths(scores, blank):
    """Maps each transcription to its possible paths, as (score, path), for (T, C) scores."""
    rows = scores.tolist()
    found = defaultdict(list)
    for path in itertools.product(range(scores.shape[1]), repeat=len(rows)):
        score = sum(row[token] for row, token in zip(rows, path, strict=True))
        if score > -math.inf:
            found[collapse(path, blank)].append((score, path))
    return found


def total_score(paths):
    return torch.tensor([score for score, _ in paths], dtype=torch.float64).logsumexp(0).item()


@st.composite
def tiny_problems(draw):
    """(T, C) float64 scores rich in ties and -inf, a blank, and a target that may not fit."""
    steps, classes = draw(st.integers(0, 5)), draw(st.integers(2, 4))
    values = st.sampled_from([0.0, -1.0, 2.0, -math.inf]) | st.floats(-30, 5, width=16)
    row = st.lists(values, min_size=classes, max_size=classes).filter(lambda r: max(r) > -math.inf)
    scores = torch.tensor(draw(st.lists(row, min_size=steps, max_size=steps)), dtype=torch.float64)
    blank = draw(st.integers(0, classes - 1))
    labels = st.sampled_from([token for token in range(classes) if token != blank])
    return scores.view(steps, classes), blank, tuple(draw(st.lists(labels, max_size=3)))
