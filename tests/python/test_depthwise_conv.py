"""The depthwise convolutions' semantics, on both devices."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import seqfuse
from seqfuse import _plans
from support import DTYPES, public_vectors, relative_error, vector_tensor
from window_support import (
    LAYOUTS,
    ODD_LAYOUTS,
    check_conv,
    our_conv,
    per_axis,
    random_tensor,
    stock_conv,
)

KERNELS = [(5,), (3, 3), (2, 4)]


@st.composite
def problems(draw):
    dims = draw(st.integers(1, 2))
    square = st.sampled_from([(3, 3), (5, 5), (7, 7)])
    kernel = draw(per_axis(1, 1, 40) if dims == 1 else square | per_axis(2, 1, 6))
    stride = draw(st.sampled_from([(1,) * dims, (2,) * dims]) | per_axis(dims, 1, 4))
    dilation = draw(st.just((1,) * dims) | per_axis(dims, 1, 3))
    padding = draw(per_axis(2, 0, 9))
    total = [sum(padding)] if dims == 1 else [2 * side for side in padding]
    sizes = [
        max(1, (taps - 1) * spacing + 1 - padded) + draw(st.integers(0, 150 if dims == 1 else 20))
        for taps, spacing, padded in zip(kernel, dilation, total, strict=True)
    ]
    return {
        "shape": (draw(st.integers(1, 5)), draw(st.integers(1, 40)), *sizes),
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "multiplier": draw(st.sampled_from([1, 1, 2, 3])),
        "dtype": draw(st.sampled_from(DTYPES)),
        "grad_layout": draw(st.sampled_from(ODD_LAYOUTS)),
    }


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
@given(problem=problems(), is_forced=st.booleans())
def test_any_problem_equals_float64(device, layout, problem, is_forced):
    """Left alone, a GPU takes the direct kernels for most problems this small."""
    tuned = "lines" if len(problem["kernel"]) == 1 else "rolling"
    with _plans.forced("depthwise_conv", tuned if is_forced else ""):
        check_conv(device=device, layout=layout, **problem)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "kernel", "settings"),
    [
        ((2, 70, 2100), (31,), {"padding": 15}),
        ((1, 20, 2100), (200,), {"stride": 3, "padding": (199, 0)}),
        ((1, 20, 70, 300), (3, 3), {"stride": 2, "padding": 1}),
        ((2, 6, 90, 130), (7, 7), {"padding": 40, "multiplier": 2}),
    ],
    ids=str,
)
def test_planes_of_several_tiles(device, layout, shape, kernel, settings):
    check_conv(shape, kernel, torch.float, device, layout, **settings)


@pytest.mark.parametrize("vector", public_vectors("conv2d"))
def test_public_vectors(device, vector):
    inputs = dict(vector["inputs"])
    inputs.pop("groups", None)
    for name in ("input", "weight", "bias"):
        inputs[name] = vector_tensor(inputs[name], torch.float, device)
    want = vector_tensor(vector["expected"]["output"], torch.float, device)
    torch.testing.assert_close(
        seqfuse.depthwise_conv2d(**inputs), want, rtol=0, atol=vector["atol"]
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kernel", [(4,), *KERNELS], ids=str)
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_named_padding(device, kernel, padding):
    for dilation in (1, 3):
        shape = (2, 9, *[18] * len(kernel))
        check_conv(shape, kernel, torch.double, device, padding=padding, dilation=dilation)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_weight_gradient_of_4096_ones(device, dtype, kernel):
    input = torch.ones(4096, 2, *kernel, dtype=dtype, device=device)
    leaves = [input.new_ones(size).requires_grad_() for size in [(2, 1, *kernel), 2]]
    for gradient in torch.autograd.grad(our_conv(input, *leaves).sum(), leaves):
        assert (gradient == 4096).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_results_keep_the_layout_and_repeat_bitwise(device, layout, kernel):
    input = random_tensor((9, 24, *[40] * len(kernel)), torch.float, device, layout)
    leaves = [input, input.new_empty(24, 1, *kernel).normal_(), input.new_ones(24)]
    leaves = [leaf.requires_grad_() for leaf in leaves]

    def step():
        output = our_conv(*leaves, padding="same")
        return output, *torch.autograd.grad(output, leaves, output)

    first = step()
    assert first[0].stride() == first[1].stride() == input.stride()
    for _ in range(5):
        assert all(map(torch.equal, step(), first))


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_unbatched_and_empty_input(device, kernel):
    input = random_tensor((1, 3, *[8] * len(kernel)), torch.double, device, "channels_last")
    weight = random_tensor((6, 1, *kernel), torch.double, device).requires_grad_()
    assert relative_error(our_conv(input[0], weight), stock_conv(input, weight)[0]) < 1e-14
    output = our_conv(input[:0], weight)
    assert output.shape == stock_conv(input[:0], weight).shape
    assert not torch.autograd.grad(output.sum(), weight)[0].any()


def test_huge_dilation_costs_no_more_than_the_data(device):
    input, weight = torch.randn(1, 2, 4, 4, device=device), torch.randn(2, 1, 3, 3, device=device)
    output = seqfuse.depthwise_conv2d(input, weight, padding="same", dilation=10**9)
    assert torch.equal(output, input * weight[:, :, 1:2, 1])


@pytest.mark.parametrize("kernel", [(3,), (2, 3)], ids=str)
def test_higher_derivatives_and_transforms(device, kernel):
    shapes = [(2, 2, *[4] * len(kernel)), (4, 1, *kernel), (4,)]
    leaves = [random_tensor(shape, torch.double, device).requires_grad_() for shape in shapes]
    padding = (2, 0)

    def conv(*tensors, function=our_conv):
        return function(*tensors, stride=2, padding=padding)

    assert torch.autograd.gradcheck(conv, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(conv, leaves, check_fwd_over_rev=True, fast_mode=True)

    def per_sample(function):
        def loss(weight, sample):
            return conv(sample, weight, function=function).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(leaves[1], leaves[0])

    assert relative_error(per_sample(our_conv), per_sample(stock_conv)) < 1e-13


def test_autocast(device):
    module = seqfuse.DepthwiseConv2d(4, 4, 3, groups=4, device=device)
    input = torch.randn(2, 4, 6, 6, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        output = module(input)
        assert torch.func.vmap(module)(input).dtype == output.dtype == torch.bfloat16
    output.sum().backward()
    assert module.weight.grad.dtype == torch.float
    assert relative_error(output, module(input)) < 1e-2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operator_conventions(device, layout):
    input = random_tensor((2, 4, 9), torch.float, device, layout).requires_grad_()
    weight = random_tensor((8, 1, 3), torch.float, device).requires_grad_()
    arguments = (input, weight, None, 1, [2], [2, 0], [1])
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    results = torch.library.opcheck(torch.ops.seqfuse.depthwise_conv, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float, torch.double], ids=str)
@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
def test_modules_equal_the_stock_ones(device, layout, dtype, padding_mode):
    settings = {"padding": "same", "groups": 4, "padding_mode": padding_mode}
    plain = nn.Conv2d(4, 8, 3, **settings)
    for stock, ours in [
        (nn.Conv1d(4, 8, 3, **settings), seqfuse.DepthwiseConv1d),
        (plain, seqfuse.DepthwiseConv2d),
        (copy.deepcopy(plain).to(memory_format=torch.channels_last), seqfuse.DepthwiseConv2d),
    ]:
        stock.to(device, dtype)
        module = copy.deepcopy(stock)
        module.__class__ = ours
        assert vars(ours(4, 8, 3, **settings)).keys() == vars(stock).keys()
        batch = random_tensor((2, 4, *[7] * (stock.weight.dim() - 2)), dtype, device, layout)
        for input in (batch, batch[0]):
            got, want = module(input), stock(input)
            assert relative_error(got, want) < 1e-3  # cuDNN may use TF32
            assert got.stride() == want.stride()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": torch.zeros(4)}, r"input has shape \[4\], but needs 3 dimensions"),
        ({"input": torch.zeros(1, 4, 8).long()}, "input has dtype Long"),
        ({"input": torch.zeros(1, 0, 8)}, "at least one channel"),
        ({"input": torch.zeros(1, 4, 2)}, "dimension 2 needs a size of at least 3"),
        ({"weight": torch.zeros(6, 1, 3)}, r"weight has shape \[6, 1, 3\], but for 4 channels"),
        ({"weight": torch.zeros(4, 2, 3)}, r"weight has shape \[4, 2, 3\]"),
        ({"weight": torch.zeros(4, 1, 0)}, "the weight's kernel size is 0"),
        ({"weight": torch.zeros(4, 1, 3).double()}, "weight has dtype Double, but needs Float"),
        ({"weight": torch.zeros(4, 1, 3, device="meta")}, "weight is on meta"),
        ({"bias": torch.zeros(3)}, r"bias has shape \[3\], but needs \[4\]"),
        ({"stride": 0}, "stride is 0"),
        ({"stride": (1, 1)}, r"stride is \[1, 1\], but needs one integer"),
        ({"padding": (1, -1)}, "padding is -1"),
        ({"padding": ()}, r"padding is \[\]"),
        ({"padding": "full"}, "padding is 'full'"),
        ({"padding": "same", "stride": 2}, "stride is 2, but needs to be 1"),
        ({"dilation": 2**31}, "dilation is 2147483648"),
        ({"dilation": 2**30}, "the dilated kernel spans"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"input": torch.zeros(1, 4, 8), "weight": torch.zeros(4, 1, 3)} | changes
    with pytest.raises(
        (RuntimeError, TypeError, ValueError), match="depthwise_conv1d: .*" + message
    ):
        seqfuse.depthwise_conv1d(**arguments)


def test_bad_modules_and_gradients():
    with pytest.raises(ValueError, match="groups is 1, but needs to equal in_channels, 4"):
        seqfuse.DepthwiseConv2d(4, 4, 3)
    with pytest.raises(RuntimeError, match="needs 4 channels"):
        seqfuse.DepthwiseConv1d(4, 4, 3, groups=4)(torch.zeros(1, 2, 8))
    input, weight = torch.zeros(1, 4, 8), torch.zeros(4, 1, 3)
    with pytest.raises(RuntimeError, match=r"grad_output has shape \[1, 4, 8\]"):
        torch.ops.seqfuse._depthwise_conv_backward(
            input, input, weight, 1, [1], [0], [1], [True] * 3
        )
