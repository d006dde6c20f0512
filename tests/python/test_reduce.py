"""l2_loss, sum, mean and vector_norm of one tensor."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqfuse
from reduce_reference import (
    OPS,
    ROUNDING,
    TUNED,
    check_reduction,
    embedded,
    random_values,
    result_dtype,
)
from support import DTYPES, relative_error

# A shape and axes for each way through the planners.
LAYOUTS = [
    ((70001,), None),
    ((37, 1001), 1),
    ((37, 1001), 0),
    ((300, 64), 1),
    ((300, 64), 0),
    ((20011, 3), 1),
    ((20011, 3), 0),
    ((50, 7, 5), 1),
    ((3, 5000, 5), 1),
    ((130, 41, 9), (0, 2)),
    ((5, 6, 7, 40), (0, 2)),
    ((2, 3000), 0),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPS)
def test_equals_float64(device, dtype, name):
    for shape, dim in LAYOUTS:
        check_reduction(name, random_values(shape, dtype, device), dim, backward=name != "norm -1")


@st.composite
def problems(draw):
    rank = draw(st.integers(0, 4))
    shape, room = [], 100_000
    for _ in range(rank):
        sizes = st.sampled_from([1, 2, 3, 8, 16, 64, 200, 1024]) | st.integers(1, 3000)
        shape.append(max(min(draw(sizes), room), 1))
        room //= shape[-1]

    def per_axis(*choices):
        return draw(st.none() | st.tuples(*[st.sampled_from(choices)] * rank))

    layout = {
        "order": draw(st.permutations(range(rank))),
        "offset": draw(st.sampled_from([0, 0, 1, 3, 8])),
        "gaps": per_axis(0, 0, 1, 8),
        "steps": per_axis(1, 1, 1, 2),
    }
    axes = draw(st.lists(st.integers(-rank, -1), unique=True)) if rank else []
    return draw(st.permutations(shape)), layout, tuple(axes) or None, draw(st.booleans())


@settings(max_examples=150)
@given(problems(), st.sampled_from(DTYPES), st.sampled_from([*TUNED, "norm 3"]))
def test_any_shape_axes_strides_and_alignment(device, problem, dtype, name):
    shape, layout, dim, keepdim = problem
    check_reduction(name, embedded(random_values(shape, dtype, device), **layout), dim, keepdim)


@pytest.mark.parametrize("dim", [None, 0, 1, 2, (0, 2)])
def test_broadcast_and_overlapping_input(device, dim):
    values = random_values(400, torch.float32, device)
    check_reduction("l2_loss", values.view(20, 1, 20).expand(20, 50, 20), dim)
    check_reduction("norm 2", values.unfold(0, 90, 1).unfold(0, 5, 1), dim)


@pytest.mark.parametrize("name", ["l2_loss", "mean", "norm 2", "norm inf", "norm 0", "norm 3"])
def test_many_axes_that_do_not_merge(device, name):
    """Large enough to be cut into slices, along kept axes or along reduced ones."""
    x = random_values((2,) * 18 + (3,), torch.float32, device)
    backward = name in ("l2_loss", "norm 2")
    check_reduction(name, x, tuple(range(0, 16, 2)), backward=backward)
    check_reduction(name, x.permute(*reversed(range(19))), 3, backward=backward)
    x = embedded(random_values((2, 3, 5, 3, 7, 5, 9, 40), torch.bfloat16, device), gaps=[1] * 8)
    check_reduction(name, x, tuple(range(1, 8)), keepdim=True, backward=backward)


@pytest.mark.parametrize(("values", "loss"), [([1, 0, 3, 2], 7), ([300, 300], 90_000), ([], 0)])
def test_l2_loss_of_float16(device, values, loss):
    assert seqfuse.l2_loss(torch.tensor(values, dtype=torch.float16, device=device)).item() == loss


@pytest.mark.parametrize(("dtype", "count"), [(torch.float16, 2**25), (torch.float32, 2**28)])
def test_long_sums_do_not_stall(device, dtype, count):
    ones = torch.ones(2**14, dtype=dtype, device=device).expand(count // 2**14, -1)
    ones = ones.contiguous() if device.type == "cuda" else ones
    assert seqfuse.vector_norm(ones).item() == pytest.approx(math.sqrt(count), rel=1e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("end", ["huge", "tiny"])
def test_results_that_fit_neither_overflow_nor_underflow(device, dtype, end):
    exponent = 1014 if dtype == torch.float64 else 118
    scale = 2.0 ** (exponent if end == "huge" else -exponent + 10)
    for shape, dim in LAYOUTS[1:]:
        x = (random_values(shape, dtype, device) / 2).requires_grad_()
        for name in ("mean", "norm 2", "norm 3"):
            ours, stock = OPS[name]
            got, want = ours(x * scale, dim=dim).double() / scale, stock(x.double(), dim=dim)
            assert relative_error(got, want) < (1e-13 if dtype == torch.float64 else 2e-6)
        scaled = (x.detach() * scale).requires_grad_()
        seqfuse.vector_norm(scaled, dim=dim).sum().backward()
        torch.linalg.vector_norm(x.double(), dim=dim).sum().backward()
        assert relative_error(scaled.grad, x.grad) < 1e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_extremes_beside_ordinary_values(device, dtype):
    def tensor(*values):
        return torch.tensor(values, dtype=dtype, device=device)

    top, least = torch.finfo(dtype).max, torch.finfo(dtype).smallest_normal / 8
    assert seqfuse.sum(tensor(top, top, -top)).item() == top
    assert seqfuse.mean(tensor(top, top)).item() == top
    assert seqfuse.vector_norm(tensor(least, 1, top / 2)).item() == top / 2
    assert seqfuse.vector_norm(tensor(least, 3, 4)).item() == 5
    assert seqfuse.vector_norm(tensor(3 * least, 0, 4 * least)).item() == 5 * least
    root = 2.0 ** (512 if dtype == torch.float64 else 64)  # its square overflows; half that fits
    assert seqfuse.l2_loss(tensor(root)).item() == root / 2 * root


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf, 0])
def test_special_values_reach_their_own_results_only(device, dtype, special):
    for shape, dim in LAYOUTS[1:8]:
        x = random_values(shape, dtype, device)
        x.view(-1)[[0, x.numel() // 2, -1]] = special
        x.select(dim, 1).zero_()
        for ours, stock in OPS.values():
            got = ours(x, dim=dim)
            want = stock(x.double(), dim=dim).to(got.dtype)
            torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("result", DTYPES)
def test_dtype_rounds_once(device, dtype, result):
    for shape, dim in LAYOUTS[:7]:
        x = (random_values(shape, dtype, device) / 16).requires_grad_()
        for name in ("l2_loss", "sum", "norm 2", "norm inf"):
            got, want = OPS[name][0](x, dim=dim, dtype=result), OPS[name][1](x.double(), dim=dim)
            assert got.dtype == result
            assert relative_error(got, want) < ROUNDING[result]
        # The last was the largest magnitude, which a rounded result would no longer equal.
        (got,), (want,) = (torch.autograd.grad(y.sum(), x) for y in (got, want))
        assert relative_error(got, want) < 1e-2


@pytest.mark.parametrize("name", ["l2_loss", "sum", "mean", "norm 2", "norm 0", "norm 3"])
@pytest.mark.parametrize("dim", [None, 0, 1])
def test_empty_input(device, name, dim):
    x = torch.empty(0, 3, dtype=torch.float16, device=device, requires_grad=True)
    got = OPS[name][0](x, dim=dim)
    torch.testing.assert_close(got, OPS[name][1](x.float(), dim=dim), equal_nan=True)
    assert torch.autograd.grad(got.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize("order", [0, 0.5, 1, 2, 3, math.inf, -math.inf])
@pytest.mark.parametrize("dim", [None, 1])
def test_gradient_of_a_norm_at_zero_is_zero(device, order, dim):
    x = torch.zeros(3, 40, device=device, requires_grad=True)
    seqfuse.vector_norm(x, order, dim).sum().backward()
    assert x.grad.tolist() == torch.zeros(3, 40).tolist()


@pytest.mark.parametrize("name", OPS)
def test_an_axis_of_one_element(device, name):
    x = random_values((1, 70, 30), torch.float32, device).transpose(1, 2)
    check_reduction(name, x, 0, backward=name in TUNED)


@pytest.mark.parametrize("dim", [None, 1])
def test_gradient_of_a_float64_norm_beyond_float32(device, dim):
    x = torch.full((2, 4), 3e38, device=device, requires_grad=True)
    seqfuse.vector_norm(x, dim=dim, dtype=torch.float64).sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 0.5 if dim else 8**-0.5))


def test_dim_may_be_a_numpy_integer():
    numpy = pytest.importorskip("numpy")
    assert seqfuse.sum(torch.ones(2, 3), numpy.int64(1)).tolist() == [3, 3]


def test_ties_share_the_gradient_of_an_infinite_norm(device):
    x = torch.tensor([[2.0, -2, 1], [0, 1, -2]], device=device, requires_grad=True)
    (whole,) = torch.autograd.grad(3 * seqfuse.vector_norm(x, math.inf), x)
    assert whole.tolist() == [[1, -1, 0], [0, 0, -1]]
    (rows,) = torch.autograd.grad(seqfuse.vector_norm(x, math.inf, 1).sum(), x)
    assert rows.tolist() == [[0.5, -0.5, 0], [0, 0, -1]]


def test_a_sum_does_not_hold_on_to_its_input(device):
    leaf = torch.ones(4, device=device, requires_grad=True)
    x = leaf * 2
    total = seqfuse.sum(x) + seqfuse.mean(x)
    x.zero_()
    total.backward()
    assert leaf.grad.tolist() == [2.5] * 4


def test_the_number_of_threads_changes_no_bit():
    before = torch.get_num_threads()
    inputs = [(random_values(shape, torch.float64, "cpu"), dim) for shape, dim in LAYOUTS]
    a, b = torch.randn(2, 700, 700, dtype=torch.float64)
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        losses = [seqfuse.l2_loss(x, dim) for x, dim in inputs]
        norms = [seqfuse.vector_norm(a, 2.7, dim) for dim in (None, 0, 1)]
        pairs = [seqfuse.vector_norm([a, b], 2.7), seqfuse.mse_loss(a, b.T)]
        results.append([*losses, *norms, *pairs])
    torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("dtype", DTYPES)
def test_autocast_gives_float32_or_wider(device, dtype):
    x = random_values((4, 5), dtype, device)
    with torch.autocast(device.type):
        results = [ours(x) for ours, _ in TUNED.values()]
        results += [seqfuse.mse_loss(x, x, reduction=kind) for kind in ("mean", "none")]
    assert {result.dtype for result in results} == {result_dtype(dtype)}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: seqfuse.sum(x.long()), TypeError, "sum: input has dtype Long, but needs float"),
        (lambda x: seqfuse.mean(x, dtype=torch.int32), TypeError, "mean: dtype is Int, but needs"),
        (lambda x: seqfuse.l2_loss(x, 2), IndexError, r"l2_loss: dim is 2, .* in \[-2, 1\]"),
        (lambda x: seqfuse.sum(x, (1, -1)), RuntimeError, "each axis at most once"),
        (lambda x: seqfuse.vector_norm(x, math.nan), ValueError, "order is nan"),
        (lambda x: seqfuse.vector_norm(x[:0], math.inf), RuntimeError, "at least one element"),
        (lambda x: seqfuse.vector_norm([x[:0]], -1), RuntimeError, "at least one element"),
        (lambda x: seqfuse.sum([x]), ValueError, "sum: input is a list, but needs to be a tensor"),
        (lambda x: seqfuse.l2_loss([x], 0), ValueError, "an iterable of tensors needs neither"),
        (lambda x: seqfuse.l2_loss([x, x.int()]), TypeError, "tensor 1 has dtype Int"),
        (lambda x: seqfuse.l2_loss([x, x.to("meta")]), RuntimeError, "tensor 1 is on meta"),
        (
            lambda x: torch.ops.seqfuse._reduce_backward(x, x, None, "l2_loss", 2, [0], False),
            RuntimeError,
            r"grad has shape \[2, 3\], but needs \[3\]",
        ),
        (
            lambda x: torch.ops.seqfuse._reduce_list_backward(x.sum(), [x], None, "vector_norm", 2),
            ValueError,
            "result is missing",
        ),
    ],
)
def test_bad_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3, device=device))
