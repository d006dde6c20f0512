"""clip_grad_norm_ on DTensor gradients. The test runs this file as each of two processes."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import seqfuse
from support import leave_process_group, run_two_processes


def check_fully_sharded_model(mesh):
    from torch.distributed.fsdp import fully_shard

    # Rows that two ranks cannot share evenly, and a last layer of which one rank holds nothing.
    whole = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 1))
    sharded, x = fully_shard(copy.deepcopy(whole), mesh=mesh), torch.randn(4, 6)
    for norm_type, layers in [*((order, slice(2)) for order in range(4)), (math.inf, slice(1, 2))]:
        for model in (whole, sharded):
            model.zero_grad()
            model(x).square().sum().backward()
        ours, stock = (
            [p for layer in list(m)[layers] for p in layer.parameters()] for m in (sharded, whole)
        )
        got = seqfuse.clip_grad_norm_(ours, 0.1, norm_type)
        want = nn.utils.clip_grad_norm_(stock, 0.1, norm_type)
        assert want > 0.1
        torch.testing.assert_close(got.full_tensor(), want)
        torch.testing.assert_close([p.grad.full_tensor() for p in ours], [p.grad for p in stock])


def check_mixed_placements(mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    def clip(first, **options):
        grads = [
            DTensor.from_local(torch.tensor([first]), mesh, [Shard(0)]),
            DTensor.from_local(torch.tensor([4e19]), mesh, [Replicate()]),
            DTensor.from_local(torch.tensor([6e19]), mesh, [Partial()]),
            torch.tensor([84e19]),
        ]
        parameters = [nn.Parameter(torch.zeros_like(grad)) for grad in grads]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        return seqfuse.clip_grad_norm_(parameters, 85, **options).item(), grads

    norm, grads = clip(3e19 * dist.get_rank())
    assert norm == pytest.approx(85e19)  # of 0, 3, 4, 12 and 84
    values = torch.cat([grad.full_tensor() for grad in grads[:3]] + grads[3:])
    assert values.tolist() == pytest.approx([0, 3, 4, 12, 84])

    nan_on_one_rank = math.nan if dist.get_rank() else 1.0
    assert math.isnan(clip(nan_on_one_rank, norm_type=math.inf)[0])
    with pytest.raises(RuntimeError, match="non-finite"):
        clip(nan_on_one_rank, error_if_nonfinite=True)


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_two_ranks_clip_as_one_process_does():
    assert run_two_processes(__file__).count("checked") == 2


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    for check in (check_fully_sharded_model, check_mixed_placements):
        check(dist.init_device_mesh("cpu", (2,)))
    print("checked", flush=True)
    leave_process_group()
