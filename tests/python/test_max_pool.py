"""Max pooling's semantics, on both devices."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import seqfuse
from support import DTYPES, public_vectors, vector_tensor
from window_support import (
    LAYOUTS,
    ODD_LAYOUTS,
    check_pool,
    our_pool,
    per_axis,
    random_tensor,
    stock_pool,
)

NAN, INF = float("nan"), float("inf")


@st.composite
def problems(draw):
    dims = draw(st.integers(1, 2))
    kernel = draw(st.sampled_from([(2,) * dims, (3,) * dims]) | per_axis(dims, 1, 6))
    dilation = draw(st.just((1,) * dims) | per_axis(dims, 1, 3))
    spans = [(taps - 1) * spacing + 1 for taps, spacing in zip(kernel, dilation, strict=True)]
    sizes = [span + draw(st.integers(0, 24)) for span in spans]
    return {
        "shape": (
            draw(st.integers(1, 5)),
            draw(st.sampled_from([8, 16]) | st.integers(1, 40)),
            *sizes,
        ),
        "kernel_size": kernel,
        "stride": draw(st.sampled_from([None, 2]) | per_axis(dims, 1, 4)),
        "padding": tuple(draw(st.integers(0, taps // 2)) for taps in kernel),
        "dilation": dilation,
        "ceil_mode": draw(st.booleans()),
        "dtype": draw(st.sampled_from(DTYPES)),
        "grad_layout": draw(st.sampled_from(ODD_LAYOUTS)),
    }


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
@given(problem=problems())
def test_any_problem_equals_float64(device, layout, problem):
    check_pool(device=device, layout=layout, **problem)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 72, 2000), (1, 24, 70, 304)], ids=str)
def test_planes_of_several_tiles(device, layout, shape):
    check_pool(shape, torch.half, device, layout, kernel_size=3, stride=2, padding=1)


def test_output_sizes_and_refusals_are_stock():
    for size, kernel, stride, dilation, ceil_mode in product(
        range(1, 9), range(1, 5), range(1, 5), [1, 2], [False, True]
    ):
        for padding in range(kernel):
            outcomes = []
            for pool in (stock_pool(2), our_pool(2)):
                try:
                    input = torch.zeros(1, size, size)
                    outcomes.append(pool(input, kernel, stride, padding, dilation, ceil_mode).shape)
                except RuntimeError:
                    outcomes.append(None)
            assert outcomes[0] == outcomes[1], (size, kernel, stride, padding, dilation, ceil_mode)


@pytest.mark.parametrize("vector", public_vectors("max_pool2d"))
def test_public_vectors(device, vector):
    inputs = vector["inputs"] | {"input": vector_tensor(vector["inputs"]["input"], device=device)}
    output, indices = seqfuse.max_pool2d(**inputs, return_indices=True)
    assert torch.equal(output.cpu(), vector_tensor(vector["expected"]["output"]))
    if "indices" in vector["expected"]:
        assert indices.tolist() == vector["expected"]["indices"]


@pytest.mark.parametrize(
    ("values", "winner", "dtypes"),
    [
        ([NAN, 5, NAN, 1], 2, DTYPES),
        ([-INF, -INF], 0, DTYPES),
        ([2, 2], 0, DTYPES),
        ([-0.0, 0.0], 0, DTYPES),
        ([1, 1 + 1e-12], 1, [torch.double]),
        ([-3e39, -2e39], 1, [torch.double]),
        ([1e-41, 1e-39], 1, [torch.bfloat16, torch.float]),
    ],
    ids=str,
)
def test_which_element_wins(device, values, winner, dtypes):
    for dtype in dtypes:
        input = torch.tensor([values], dtype=dtype, device=device, requires_grad=True)
        output = seqfuse.max_pool1d(input, len(values))
        output.sum().backward()
        assert repr(output.item()) == repr(input[0, winner].item())
        assert input.grad[0].tolist() == [float(i == winner) for i in range(len(values))]


@pytest.mark.parametrize("create_graph", [False, True])
def test_361_windows_that_pick_one_element_are_rounded_once(device, create_graph):
    input = torch.zeros(1, 37, 37, dtype=torch.bfloat16, device=device)
    input[0, 18, 18] = 1
    output = seqfuse.max_pool2d(input.requires_grad_(), 19, 1)
    upstream = torch.ones_like(output, requires_grad=True)
    (gradient,) = torch.autograd.grad(output, input, upstream, create_graph=create_graph)
    assert gradient[0, 18, 18] == 360


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_window_of_padding_alone_has_no_gradient(device, create_graph):
    input = torch.ones(1, 1, device=device, requires_grad=True)
    output = seqfuse.max_pool1d(input, 2, padding=1, dilation=2)
    upstream = torch.ones_like(output, requires_grad=True)
    assert output.item() == -INF
    assert torch.autograd.grad(output, input, upstream, create_graph=create_graph)[0].item() == 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dims", [1, 2])
def test_keeps_the_layout_and_saves_a_byte_an_output(device, layout, dims):
    input = random_tensor((2, 8, *[16] * dims), torch.float, device, layout).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = our_pool(dims)(input, 3, 1, 1)
    assert sum(tensor.nbytes for tensor in saved) == output.numel()
    (gradient,) = torch.autograd.grad(output.sum(), input)
    assert output.stride() == gradient.stride() == input.stride()


@pytest.mark.parametrize("dims", [1, 2])
def test_unbatched_empty_and_autocast_input(device, dims):
    input = random_tensor((1, 3, *[8] * dims), torch.float, device, "channels_last")
    with torch.autocast(device.type, torch.bfloat16):
        output = our_pool(dims)(input[0], 3)
    assert output.dtype == torch.float
    assert torch.equal(output, stock_pool(dims)(input, 3)[0])
    empty = input[:0].requires_grad_()
    assert torch.autograd.grad(our_pool(dims)(empty, 3).sum(), empty)[0].shape == empty.shape


@pytest.mark.parametrize("dims", [1, 2])
def test_higher_derivatives_and_transforms(device, dims):
    input = random_tensor((2, 2, *[7] * dims), torch.double, device).requires_grad_()

    def pool(tensor, function=our_pool):
        return function(dims)(tensor, (3, 2)[:dims], 2, 1, 2, True).square()

    assert torch.autograd.gradcheck(pool, input, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(pool, input, check_fwd_over_rev=True, fast_mode=True)
    (want,) = torch.autograd.grad(pool(input, stock_pool).sum(), input)
    torch.testing.assert_close(
        torch.autograd.grad(pool(input).sum(), input, create_graph=True)[0], want
    )
    torch.testing.assert_close(
        torch.func.vmap(torch.func.grad(lambda x: pool(x).sum()))(input), want
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operator_conventions(device, layout):
    input = random_tensor((2, 4, 9, 8), torch.float, device, layout).requires_grad_()
    arguments = (input, 2, [3], [2], [1], [1], True, True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    results = torch.library.opcheck(torch.ops.seqfuse.max_pool, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dims", [1, 2])
def test_modules_equal_the_stock_ones(device, layout, dims):
    kinds = (nn.MaxPool1d, seqfuse.MaxPool1d) if dims == 1 else (nn.MaxPool2d, seqfuse.MaxPool2d)
    for return_indices, requires_grad in product([False, True], repeat=2):
        stock, ours = (kind(3, 2, 1, 1, return_indices, True) for kind in kinds)
        assert vars(ours).keys() == vars(stock).keys()
        batch = random_tensor((2, 4, *[8] * dims), torch.float, device, layout)
        for input in (batch.requires_grad_(requires_grad), batch[0]):
            torch.testing.assert_close(ours(input), stock(input), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": torch.zeros(4, 4)}, r"input has shape \[4, 4\], but needs 4 dimensions"),
        ({"input": torch.zeros(1, 4, 4).int()}, "input has dtype Int"),
        ({"input": torch.zeros(1, 1, 4)}, "dimension 1 needs a size of at least 2"),
        ({"kernel_size": 0}, "kernel_size is 0"),
        ({"kernel_size": (2, 2, 2)}, "but needs one integer or two"),
        ({"kernel_size": 2**16, "padding": 2**15}, "the kernel has 4294967296 elements"),
        ({"stride": -1}, "stride is -1"),
        ({"padding": 2}, "padding is 2, but needs to be at most half of kernel_size 2"),
        ({"dilation": 0}, "dilation is 0"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((RuntimeError, TypeError), match="max_pool2d: .*" + message):
        seqfuse.max_pool2d(**{"input": torch.zeros(1, 4, 4), "kernel_size": 2} | changes)


def test_the_backward_operator_checks_its_tensors():
    def backward(positions, input_size):
        window = (1, [2], [2], [0], [1], False)
        gradient = torch.ones(1, 2)
        return torch.ops.seqfuse._max_pool_backward(gradient, positions, input_size, False, *window)

    positions = torch.tensor([[1, 200]], dtype=torch.uint8)
    assert backward(positions, [1, 4]).tolist() == [[0, 1, 0, 0]]
    for arguments, message in [
        ((positions, [1, 6]), "grad_output has shape"),
        ((positions, [4]), "input_size is"),
        ((positions[:, :1], [1, 4]), "positions has shape"),
        ((positions.long(), [1, 4]), "positions has dtype"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            backward(*arguments)
