"""What every op promises in eager mode."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import seqfuse
from op_table import OPS, assert_same_bits, every_differentiable_op, every_op
from support import DTYPES, misaligned, relative_error, scattered

TOLERANCES = {torch.half: 5e-3, torch.bfloat16: 4e-2, torch.float: 3e-3, torch.double: 1e-12}


def test_the_table_holds_every_public_function():
    functions = {name for name in seqfuse.__all__ if inspect.isfunction(getattr(seqfuse, name))}
    assert functions - {op.name for op in OPS} == {
        "convert",
        "revert",
        "enable",
        "disable",
        "report",
        "scan",  # which takes a function, and has tests of its own
    }


@every_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_dtype_strides_and_alignment_give_repeatable_results(op, device, dtype):
    inputs = op.inputs(device, dtype, frames=32, width=16)
    want = op.step([x.cpu().double() if x.is_floating_point() else x.cpu() for x in inputs])
    for arrange in [torch.clone, scattered, misaligned]:
        got = op.step([arrange(x) for x in inputs])
        assert_same_bits(op.step([arrange(x) for x in inputs]), got)
        for one, exact in zip(got, want, strict=True):
            assert one.device.type == device.type
            assert relative_error(one, exact) <= TOLERANCES[dtype] * one.is_floating_point()


@every_op
def test_inference_mode(op, device):
    inputs = op.inputs(device, torch.float64)
    with torch.inference_mode():
        got = op.results(*[x.clone() for x in inputs])
    torch.testing.assert_close(list(got), op.step(inputs)[: len(got)], rtol=1e-12, atol=1e-12)


@every_op
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(op, device, half):
    def under_autocast(*inputs):
        with torch.autocast(device.type, half):
            return op.results(*inputs)

    for dtype in [torch.float32, half]:
        inputs = op.inputs(device, dtype)
        got, want = op.step(inputs, under_autocast), op.step(inputs)
        dtypes = [{"half": half, "float": torch.float32, "input": dtype}[x] for x in op.autocast]
        assert [x.dtype for x in got if x.is_floating_point()][: len(dtypes)] == dtypes
        assert all(
            relative_error(*pair) <= TOLERANCES[half] for pair in zip(got, want, strict=True)
        )


@every_differentiable_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(op, device, reentrant):
    inputs = op.inputs(device, torch.float64)
    leaves = op.leaves(inputs)
    results = checkpoint(op.results, *leaves, use_reentrant=reentrant)
    torch.autograd.backward(results, [result.detach() for result in results])
    got = [*results, *(x.grad for x in leaves if x.requires_grad)]
    torch.testing.assert_close(got, op.step(inputs), rtol=1e-12, atol=1e-12)


@every_op
def test_several_threads(op, device):
    problems = [op.inputs(device, frames=frames) for frames in (9, 40, 13, 70)]
    want = [op.step(inputs) for inputs in problems]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(pool.map(op.step, problems * 5), want * 5)


@every_op
@pytest.mark.cuda
def test_work_stays_on_the_current_stream(op):
    """The inputs arrive late on a side stream, so a kernel on any other would read zeros."""
    inputs = op.inputs("cuda")
    want, late = op.step(inputs), [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        op.step(inputs)  # a stream's first allocations wait for the whole GPU
        torch.cuda._sleep(50_000_000)
        torch._foreach_copy_(late, inputs)
        got = op.step(late)
    torch.cuda.synchronize()
    assert_same_bits(got, want)


@every_op
@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_work_goes_to_the_device_of_the_input(op):
    inputs = op.inputs("cuda:1")
    got = op.step(inputs)
    with torch.cuda.device(1):
        assert_same_bits(got, op.step(inputs))


@every_op
@pytest.mark.cuda
def test_a_cuda_graph_replays_on_new_values_and_lengths(op):
    inputs = op.inputs("cuda")
    op.step(inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = op.step(inputs)
    for x, (new, batch_axis) in zip(inputs, op.draw(13, 6), strict=True):
        x.copy_(new if batch_axis is None else new.flip(batch_axis))
    graph.replay()
    assert_same_bits(got, op.step(inputs))


def of_floats(op, device):
    """A small problem, as a function of its floating-point inputs, and those inputs."""
    inputs = op.inputs(device, torch.float64, frames=5, width=3)

    def function(*floats):
        remaining = iter(floats)
        return op.results(*(next(remaining) if x.is_floating_point() else x for x in inputs))

    return function, [x for x in inputs if x.is_floating_point()]


def passes_or_may_refuse(op, check):
    try:
        check()
    except NotImplementedError:
        assert op.may_refuse_higher_order


@every_differentiable_op
def test_gradients_of_both_modes_and_orders_match_finite_differences(op, device):
    function, floats = of_floats(op, device)
    options = {"func": function, "inputs": op.leaves(floats), "fast_mode": True}
    assert torch.autograd.gradcheck(**options, check_batched_grad=True)
    passes_or_may_refuse(op, partial(torch.autograd.gradcheck, **options, check_forward_ad=True))
    passes_or_may_refuse(op, partial(torch.autograd.gradgradcheck, **options))


@every_differentiable_op
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_matches_autograd(op, device):
    function, (first, *rest) = of_floats(op, device)

    def loss(x):
        return sum(result.sin().sum() for result in function(x, *rest))

    def gradient(x):
        return torch.autograd.grad(loss(leaf := x.detach().requires_grad_()), leaf)[0]

    def check():
        other = torch.randn_like(first)
        want = torch.stack([gradient(first), gradient(other)])
        torch.testing.assert_close(torch.func.grad(loss)(first), want[0])
        torch.testing.assert_close(
            torch.func.jvp(loss, (first,), (other,))[1], (want[0] * other).sum()
        )
        per_sample = torch.func.vmap(torch.func.grad(loss))(torch.stack([first, other]))
        torch.testing.assert_close(per_sample, want)

    passes_or_may_refuse(op, check)
