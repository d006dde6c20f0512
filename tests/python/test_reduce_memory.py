"""No reduction makes a temporary nearly as large as its input."""

from itertools import accumulate

import pytest
import torch

import seqfuse

ROWS, COLUMNS = 2**13, 2**10


def peak_bytes(step, device):
    """The most that `step` has allocated at any one time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def clip(grad):
    parameter = grad.detach().requires_grad_()
    parameter.grad = grad
    seqfuse.clip_grad_norm_(parameter, 1)


def differentiate_broadcast(x, target):
    seqfuse.mse_loss(x, target.detach().requires_grad_()).backward()


STEPS = {
    "whole": lambda x: seqfuse.l2_loss(x[:, 1:]),
    "columns": lambda x: seqfuse.l2_loss(x[:, 1:], 0),
    "rows": lambda x: seqfuse.l2_loss(x[:, 1:], 1),
    "list with gaps": lambda x: seqfuse.vector_norm([x[:, 1:], x[0]]),
    "clipping with gaps": lambda x: clip(x[:, 1:]),
    "many axes": lambda x: seqfuse.sum(x.view([2] * 23), tuple(range(0, 23, 2))),
    "mse_loss of many axes": lambda x: seqfuse.mse_loss(x.view([2] * 23), x[0].view([1, 2] * 10)),
    "gradient of a broadcast row": lambda x: differentiate_broadcast(x, x[0]),
    "gradient of a broadcast column": lambda x: differentiate_broadcast(x, x[:, :1]),
}


@pytest.mark.parametrize("name", STEPS)
def test_temporaries_are_small(device, name):
    x = torch.ones(ROWS, COLUMNS, dtype=torch.float16, device=device)
    assert 0 < peak_bytes(lambda: STEPS[name](x), device) < x.nbytes / 8
