"""The reductions under higher-order autograd, torch.func and torch.compile."""

import math

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import seqfuse

FUNCTIONS = {
    "l2_loss": lambda x, y: seqfuse.l2_loss(x * y, 0),
    "sum": lambda x, y: seqfuse.sum(x * y, 1, True),
    "mean": lambda x, y: seqfuse.mean(x * y, 0),
    "norm": lambda x, y: seqfuse.vector_norm(x * y, dim=-1),
    "largest": lambda x, y: seqfuse.vector_norm(x * y, math.inf),
    "list": lambda x, y: seqfuse.vector_norm([x, y, x], 3),
    "mse_loss": seqfuse.mse_loss,
    "mse_loss none": lambda x, y: seqfuse.mse_loss(x, y, reduction="none"),
}


def operands(device, rows=3, dtype=torch.float64):
    return [
        torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        for shape in ((rows, 4), (4,))
    ]


def everything(x, y):
    return sum(function(x, y).sum() for function in FUNCTIONS.values())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives_in_both_modes(device, name):
    inputs = operands(device)
    assert torch.autograd.gradcheck(FUNCTIONS[name], inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(FUNCTIONS[name], inputs, fast_mode=True)


def test_torch_func(device):
    x, y = operands(device)
    want = torch.autograd.grad(everything(x, y), (x, y))
    torch.testing.assert_close(torch.func.grad(everything, (0, 1))(x, y), want)
    batched = torch.func.vmap(everything, (0, None))(torch.stack([x, 2 * x]), y)
    torch.testing.assert_close(batched, torch.stack([everything(x, y), everything(2 * x, y)]))


def test_one_compilation_serves_all_sizes(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(everything, backend=counter, fullgraph=True, dynamic=True)
    for rows in (5, 9):
        inputs = operands(device, rows, torch.float32)
        got, want = compiled(*inputs), everything(*inputs)
        torch.testing.assert_close(
            [got, *torch.autograd.grad(got, inputs)], [want, *torch.autograd.grad(want, inputs)]
        )
    assert counter.frame_count == 1


def test_clipping_compiles(device):
    parameters = [nn.Parameter(torch.ones(size, device=device)) for size in (9, 16)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    clip = torch.compile(seqfuse.clip_grad_norm_, backend="aot_eager", fullgraph=True)
    assert clip(parameters, 1.0).item() == 5
    assert parameters[1].grad.tolist() == pytest.approx([0.2] * 16)


def test_the_operators_pass_opcheck(device):
    x, y = operands(device, dtype=torch.float16)
    ops = torch.ops.seqfuse
    for op, arguments in [
        (ops._reduce, (x.detach().t().requires_grad_(), "vector_norm", 2.0, [0], True, None)),
        (ops._reduce_list, ([x, y], "l2_loss", 2.0, None)),
        (ops.mse_loss, (x, y, "none")),
        (ops.clip_grad_norm_, ([x.detach(), y.detach()], 1.0)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
