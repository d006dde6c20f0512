"""l2_loss and vector_norm of many tensors, and clip_grad_norm_."""

import math

import pytest
import torch
from torch import nn

import seqfuse
from reduce_reference import (
    OPS,
    ROUNDING,
    embedded,
    joined,
    mixed_tensors,
    random_values,
    result_dtype,
)
from support import DTYPES, relative_error

NORMS = [name for name in OPS if name not in ("sum", "mean", "norm -1")]


def with_gradients(grads):
    parameters = [nn.Parameter(torch.empty_like(grad)) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    return parameters


def check_each(got, want):
    """`want` is all of `got` in one float64 vector."""
    parts = want.split([tensor.numel() for tensor in got])
    for dtype in {tensor.dtype for tensor in got}:
        chosen = [i for i, tensor in enumerate(got) if tensor.dtype == dtype]
        mine, theirs = joined(got[i] for i in chosen), joined(parts[i].to(dtype) for i in chosen)
        assert relative_error(mine, theirs) < 4 * ROUNDING[dtype]


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtypes", [DTYPES[:3], DTYPES], ids=["narrow", "all"])
@pytest.mark.parametrize(("count", "largest"), [(9, 40_000), (100, 300)])
def test_a_list_is_one_vector(device, name, dtypes, count, largest):
    tensors = [x.requires_grad_() for x in mixed_tensors(count, device, dtypes, largest)]
    wide = joined(tensors).requires_grad_()
    got, want = OPS[name][0](iter(tensors)), OPS[name][1](wide)
    assert got.dtype == result_dtype(*dtypes)
    assert relative_error(got, want) < 4 * ROUNDING[got.dtype]
    assert len(got.grad_fn.next_functions) == count
    if name != "norm 0":
        scale = 1e-9 if name == "norm 0.5" else 3
        check_each(
            torch.autograd.grad(scale * got, tensors), torch.autograd.grad(scale * want, wide)[0]
        )


@pytest.mark.parametrize("norm_type", [1, 2, 3, math.inf])
def test_a_large_gradient_with_gaps_is_clipped(device, norm_type):
    memory = torch.randn(1001, 1200, device=device)
    grads, gaps = [memory[:, ::2], torch.randn(9, device=device)], memory[:, 1::2].clone()
    before = joined(grads)
    want = torch.linalg.vector_norm(before, norm_type)
    norm = seqfuse.clip_grad_norm_(with_gradients(grads), 1, norm_type)
    assert relative_error(norm, want) < ROUNDING[norm.dtype]
    check_each(grads, before / (want + 1e-6))
    assert torch.equal(memory[:, 1::2], gaps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(700, 101), (2, 3) * 4, (0, 3)])
def test_clipping_keeps_to_a_gradients_own_elements(device, dtype, shape):
    grad = embedded(random_values(shape, dtype, device), gaps=[1] * len(shape))
    memory, want = grad.new_empty(0).set_(grad.untyped_storage()), grad / 4
    gaps = memory.isnan()
    torch.ops.seqfuse._clip_([grad], torch.tensor(4e18, device=device, dtype=torch.float64), 1e18)
    assert torch.equal(grad, want)
    assert torch.equal(memory.isnan(), gaps)


def test_a_gradient_whose_elements_share_memory_is_refused(device):
    grad = torch.ones(2**18, device=device).expand(2, -1)
    with pytest.raises(RuntimeError, match="single memory location"):
        seqfuse.clip_grad_norm_(with_gradients([grad]), 1)


def test_backward_takes_over_the_gradients_without_copying_them(device):
    leaves = [torch.ones(size, device=device, requires_grad=True) for size in (3, 40, 500)]
    seqfuse.l2_loss(leaves).backward()
    assert len({leaf.grad.untyped_storage().data_ptr() for leaf in leaves}) == 1


@pytest.mark.parametrize("order", [math.inf, 1e30])
def test_frozen_tensors_count_but_get_no_gradient(device, order):
    frozen = torch.tensor([4.0, -4], device=device)
    trained = torch.tensor([4.0, 1], device=device, requires_grad=True)
    loss, largest = (
        seqfuse.l2_loss([frozen, trained]),
        seqfuse.vector_norm([frozen, trained], order),
    )
    assert loss.item() == 24.5
    assert torch.autograd.grad(loss, trained)[0].tolist() == [4, 1]
    assert torch.autograd.grad(3 * largest, trained)[0].tolist() == [1, 0]


def test_lists_without_elements(device):
    assert seqfuse.l2_loss([]).item() == 0
    assert seqfuse.vector_norm([torch.empty(0, device=device)] * 2).item() == 0
    assert seqfuse.clip_grad_norm_([nn.Parameter(torch.ones(2))], 1.0).item() == 0
    assert seqfuse.clip_grad_norm_(with_gradients([torch.empty(0, device=device)]), 1).item() == 0
    with pytest.warns(UserWarning, match="empty generator"):
        seqfuse.clip_grad_norm_(nn.ReLU().parameters(), 1.0)


@pytest.mark.parametrize(
    ("count", "largest", "norm_type"),
    [(2500, 300, 2), (9, 40_000, 2), (70, 300, 1), (70, 300, "inf"), (70, 300, 3)],
)
@pytest.mark.parametrize("dtypes", [DTYPES[:3], DTYPES], ids=["narrow", "all"])
def test_clipping_equals_float64(device, count, largest, norm_type, dtypes):
    grads = mixed_tensors(count, device, dtypes, largest)
    before = joined(grads)
    want = torch.linalg.vector_norm(before, float(norm_type))
    max_norm = want.item() / 3
    norm = seqfuse.clip_grad_norm_(with_gradients(grads), max_norm, norm_type)
    assert (norm.dtype, norm.device.type) == (result_dtype(*dtypes), device.type)
    assert relative_error(norm, want) < ROUNDING[norm.dtype]
    check_each(grads, before * max_norm / (want + 1e-6))


@pytest.mark.parametrize("dtype", DTYPES)
def test_clipping_touches_nothing_around_a_gradient(device, dtype):
    bucket = torch.ones(9000, dtype=dtype, device=device)
    spans = [(1, 2), (3, 12), (13, 1040), (1041, 1041 + 2048), (4096, 8999)]
    want = bucket.clone()
    for start, end in spans:
        want[start:end] = 0
    seqfuse.clip_grad_norm_(with_gradients([bucket[start:end] for start, end in spans]), 0)
    assert torch.equal(bucket, want)


@pytest.mark.parametrize(
    ("dtype", "values", "norm"),
    [
        (torch.float16, [6e4, 6e4], 84_852.8),
        (torch.float32, [3e19, 4e19], 5e19),
        (torch.float32, [3e38, 3e38], math.inf),  # the norm does not fit, but the gradients do
        (torch.float64, [3e200, 4e200], 5e200),
    ],
)
def test_huge_gradients_are_clipped_to_unit_length(device, dtype, values, norm):
    grad = torch.tensor(values, dtype=dtype, device=device)
    assert seqfuse.clip_grad_norm_(with_gradients([grad]), 1).item() == pytest.approx(norm)
    unit = [value / math.hypot(*values) for value in values]
    assert grad.tolist() == pytest.approx(unit, rel=ROUNDING[dtype])


@pytest.mark.parametrize("step", [1, 2])
def test_small_gradients_are_not_rewritten(device, step):
    # Any multiplication, even by 1, would flush this denormal or change the NaN's payload.
    grad = torch.tensor([0.5, 1e-40], device=device)
    signalling = torch.full((4,), 0x7F800001, dtype=torch.int32, device=device)[::step]
    assert seqfuse.clip_grad_norm_(with_gradients([grad]), 1).item() == 0.5
    torch.ops.seqfuse._clip_([signalling.view(torch.float32)], grad[0], 1)
    assert torch.equal(grad, torch.tensor([0.5, 1e-40], device=device))
    assert set(signalling.tolist()) == {0x7F800001}


@pytest.mark.parametrize("norm_type", [1, 2, 3, math.inf])
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_non_finite_gradients_are_treated_as_in_pytorch(device, norm_type, special):
    ours, stock = (
        [torch.tensor([1, special], device=device), torch.ones(50, device=device)] for _ in range(2)
    )
    with pytest.raises(RuntimeError, match="non-finite"):
        seqfuse.clip_grad_norm_(with_gradients(ours), 1, norm_type, error_if_nonfinite=True)
    torch.testing.assert_close(ours, stock, equal_nan=True)
    got = seqfuse.clip_grad_norm_(with_gradients(ours), 1, norm_type)
    want = nn.utils.clip_grad_norm_(with_gradients(stock), 1, norm_type)
    torch.testing.assert_close([got, *ours], [want, *stock], equal_nan=True)


def test_order_zero_counts_tensors_as_in_pytorch(device):
    values = [[3.0, 4.0, 5.0], [0.0, 0.0], [], [0.0, 7.0]]
    ours, stock = ([torch.tensor(row, device=device) for row in values] for _ in range(2))
    got = seqfuse.clip_grad_norm_(with_gradients(ours), 1, 0)
    want = nn.utils.clip_grad_norm_(with_gradients(stock), 1, 0, foreach=False)
    assert got.item() == 2
    torch.testing.assert_close([got, *ours], [want, *stock])


def test_a_gradient_listed_twice_is_scaled_twice_as_in_pytorch(device):
    ours, stock = (with_gradients([torch.ones(5000, device=device)]) * 2 for _ in range(2))
    got = seqfuse.clip_grad_norm_(ours, 50)
    want = nn.utils.clip_grad_norm_(stock, 50, foreach=False)
    torch.testing.assert_close([got, ours[0].grad], [want, stock[0].grad])


def test_autograd_notices_clipping_and_does_not_record_it(device):
    weight = nn.Parameter(torch.full((4,), 3.0, device=device))
    (weight.grad,) = torch.autograd.grad(weight.pow(3).sum(), weight, create_graph=True)
    penalty = weight.grad.square().sum()
    assert not seqfuse.clip_grad_norm_(weight, 1).requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


def test_with_grad_scaler(device):
    def train(clip):
        torch.manual_seed(0)
        model = nn.Linear(8, 8).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**18)  # overflows at first
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = model(torch.ones(1, 8, device=device)).float().sum()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            clip(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert 2**13 < scaler.get_scale() < 2**18
        return model.weight

    torch.testing.assert_close(train(seqfuse.clip_grad_norm_), train(nn.utils.clip_grad_norm_))


@pytest.mark.cuda
def test_clipping_across_devices():
    grads = [torch.tensor([3.0], device="cuda"), torch.tensor([4.0]), torch.empty(0)]
    norm = seqfuse.clip_grad_norm_(with_gradients(grads), 1)
    assert (norm.device.type, norm.item()) == ("cuda", 5)
    assert [grads[0].item(), grads[1].item()] == pytest.approx([0.6, 0.8])


def test_sparse_gradients_are_refused():
    embedding = nn.Embedding(4, 2, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="clip_grad_norm_: tensor 0 has layout Sparse"):
        seqfuse.clip_grad_norm_(embedding.parameters(), 1)
