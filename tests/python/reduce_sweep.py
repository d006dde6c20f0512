"""Runs every reduction kernel on tensors that end where their memory ends, for a sanitizer."""

import math

import torch

import seqfuse
from reduce_reference import STRATEGIES, mixed_tensors
from seqfuse import _plans


def sweep():
    for strategy, (problems, tunings) in STRATEGIES.items():
        for shape, dim in problems:
            for offset, dtype in ((0, torch.float16), (3, torch.float16), (1, torch.float64)):
                x = torch.randn(offset + math.prod(shape), dtype=dtype).cuda()[offset:].view(shape)
                for values in tunings:
                    with _plans.forced("reduce", strategy, **values):
                        seqfuse.l2_loss(x, dim)
    many = mixed_tensors(40, "cpu", [torch.float16, torch.float32, torch.float64])
    many = [tensor.cuda().requires_grad_() for tensor in many]
    for columns in (1001, 1000):
        x = torch.randn(37, columns).half().cuda().requires_grad_()
        norms = seqfuse.sum(seqfuse.vector_norm(x, 3, 0))
        errors = seqfuse.mse_loss(x, x[0]) + seqfuse.mse_loss(x, x.t().contiguous().t())
        (errors + seqfuse.l2_loss(many) + seqfuse.vector_norm(many, 3) + norms).backward()
    odd = torch.randn(2**19 + 3).cuda().requires_grad_()
    seqfuse.mse_loss(odd, odd.detach().half()).backward()
    x.grad = torch.ones(37, 2 * columns - 1).half().cuda()[:, ::2]
    seqfuse.clip_grad_norm_([x, *many], 1)
    torch.cuda.synchronize()


if __name__ == "__main__":
    sweep()
    print("swept")
