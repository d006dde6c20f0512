"""The transducer's loss and its gradients in float64, from the definition, and random problems."""

import math

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

# Of a gradient against float64's on the same rounded inputs.
GRADIENT_ERRORS = {torch.half: 3e-3, torch.bfloat16: 2e-2, torch.float: 1e-5, torch.double: 1e-11}
IMPOSSIBLE = -1e200

# For `_plans.forced`. The tiles are those of the fused strategy, which needs 16 bits and Hopper.
plans = st.fixed_dictionaries(
    {
        "strategy": st.sampled_from(["fused", "fused", "general"]),
        "rows": st.sampled_from([64, 192, 2**20]),
    },
    optional={
        "width": st.integers(16, 256),
        "run": st.integers(1, 3),
        "splits": st.integers(1, 3),
        "cluster": st.integers(1, 2),
    },
)


def sum_paths(blanks, labels):
    """The log-likelihood of one lattice, (T, U + 1) and (T, U), by its diagonals t + u."""
    frames, columns = blanks.shape
    padding = (0, 0, columns, columns)
    blanks = F.pad(blanks.clamp_min(IMPOSSIBLE), padding, value=IMPOSSIBLE)
    labels = F.pad(labels.clamp_min(IMPOSSIBLE), (0, 1, columns, columns), value=IMPOSSIBLE)
    column = torch.arange(columns)
    rows = torch.arange(frames + columns - 1)[:, None] - column + columns
    paths = F.pad(blanks.new_zeros(1), (0, columns - 1), value=IMPOSSIBLE)
    for blank, label in zip(blanks[rows, column], labels[rows, column], strict=True):
        moved = F.pad(paths + label, (1, -1), value=IMPOSSIBLE)
        paths = torch.stack([paths + blank, moved]).logsumexp(0)
    return torch.where(paths[-1] < IMPOSSIBLE / 2, -math.inf, paths[-1])


def losses(logits, targets, frames, counts, blank=-1, fused_log_softmax=True, fastemit=0.0):
    """Each sample's. `logits[n]` may have any size from its lengths up."""
    results = []
    for own, target, length, count in zip(logits, targets.cpu(), frames, counts, strict=True):
        scores = own[:length, : count + 1].double().cpu()
        scores = scores.log_softmax(2) if fused_log_softmax else scores
        labels = scores[:, torch.arange(count), target[:count].long()]
        if labels.requires_grad:
            labels.register_hook(lambda gradient: gradient * (1 + fastemit))
        results.append(-sum_paths(scores[..., blank], labels))
    return torch.stack(results)


def joint_losses(
    encoded, predicted, weight, bias, targets, frames, counts, activation="tanh", **options
):
    function = getattr(torch, activation)
    logits = [
        F.linear(function(own[:length, None] + other[None, : count + 1]), weight, bias)
        for own, other, length, count in zip(encoded, predicted, frames, counts, strict=True)
    ]
    return losses(logits, targets, frames, counts, **options)


def with_gradients(function, floats, *rest, exact=False, **options):
    """The losses, then the gradients of a weighted sum of them. None stays."""
    leaves = [
        x if x is None else (x.double().cpu() if exact else x).detach().requires_grad_()
        for x in floats
    ]
    loss = function(*leaves, *rest, **options)
    weights = torch.linspace(-1, 2, loss.numel() + 2)[1:-1].view_as(loss).to(loss)
    return [loss, *torch.autograd.grad(loss, [x for x in leaves if x is not None], weights)]


def random_integers(batch, frames, labels, classes, blank=-1):
    """Targets with rubbish in their padding, and lengths of which the first fill their tensors."""
    lengths, counts = torch.randint(1, frames + 1, (batch,)), torch.randint(labels + 1, (batch,))
    lengths[0], counts[0] = frames, labels
    targets = torch.randint(classes - 1, (batch, labels))
    targets += targets >= blank % classes
    targets[torch.arange(labels) >= counts[:, None]] = -100
    return targets, lengths, counts


def with_nan_padding(rows, lengths):
    return rows.masked_fill((torch.arange(rows.shape[1]) >= lengths[:, None])[..., None], math.nan)


def random_logits(batch, frames, labels, classes, blank=-1, scale=1.0):
    targets, lengths, counts = random_integers(batch, frames, labels, classes, blank)
    logits = torch.randn(batch, frames, labels + 1, classes) * scale
    for own, length, count in zip(logits, lengths, counts, strict=True):
        own[length:], own[:, count + 1 :] = math.nan, math.nan
    return logits, (targets, lengths, counts)


def random_joiner(batch, frames, labels, features, classes, blank=-1, scale=1.0):
    targets, lengths, counts = random_integers(batch, frames, labels, classes, blank)
    floats = [
        with_nan_padding(torch.randn(batch, frames, features), lengths),
        with_nan_padding(torch.randn(batch, labels + 1, features), counts + 1),
        torch.randn(classes, features) * scale / features**0.5,
        torch.randn(classes),
    ]
    return floats, (targets, lengths, counts)
