"""`linear_ctc_loss` against `F.linear` and `F.ctc_loss` in float64."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import seqfuse
from seqfuse import _plans
from support import DTYPES, relative_error
from transducer_reference import (
    GRADIENT_ERRORS,
    plans,
    random_integers,
    with_gradients,
    with_nan_padding,
)


@pytest.fixture(params=["stored", "fused"])
def every_strategy(request):
    """Where `fused` cannot run, `general` does."""
    with _plans.forced("linear_ctc_loss", request.param):
        yield


def stock(input, weight, bias, targets, *lengths, **options):
    scores = F.linear(torch.where(input.isnan(), 0, input), weight, bias).log_softmax(-1)
    return F.ctc_loss(scores, targets.cpu().clamp_min(0), *lengths, **options)


def random_problem(frames, batch, features, classes, labels, blank=0, scale=1.0):
    integers = random_integers(batch, frames, labels, classes, blank)
    input = with_nan_padding(torch.randn(batch, frames, features), integers[1]).transpose(0, 1)
    weight = torch.randn(classes, features) * scale / features**0.5
    return [input, weight, torch.randn(classes)], integers


def check(floats, integers, device, dtype, **options):
    floats = [x if x is None else x.to(device, dtype) for x in floats]
    got = with_gradients(seqfuse.linear_ctc_loss, floats, *integers, **options)
    want = with_gradients(stock, floats, *(x.cpu() for x in integers), exact=True, **options)
    assert got[0].dtype == torch.promote_types(dtype, torch.float32)
    for ours, exact in zip(got, want, strict=True):
        assert relative_error(ours, exact) <= GRADIENT_ERRORS[dtype]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data())
def test_random_problems(device, dtype, data):
    draw, sizes = data.draw, st.integers(2, 40) | st.sampled_from([64, 529])
    frames, batch, labels = draw(
        st.tuples(st.integers(1, 60), st.integers(1, 5), st.integers(0, 30))
    )
    blank = draw(st.integers(0, 1))
    floats, (targets, *lengths) = random_problem(
        frames, batch, draw(sizes), draw(sizes), labels, blank
    )
    floats[0] = floats[0].contiguous() if draw(st.booleans()) else floats[0]
    floats[2] = floats[2] if draw(st.booleans()) else None
    integers = targets[targets >= 0] if draw(st.booleans()) else targets, *lengths
    integers = [x.to(draw(st.sampled_from(["cpu", device]))) for x in integers]
    reduction = draw(st.sampled_from(["none", "mean", "sum"]))
    with _plans.forced("linear_ctc_loss", **draw(plans | st.just({"strategy": "stored"}))):
        check(floats, integers, device, dtype, blank=blank, reduction=reduction, zero_infinity=True)


@pytest.mark.usefixtures("every_strategy")
def test_five_thousand_frames_keep_their_accuracy(device):
    check(*random_problem(5000, 1, 32, 300, 400, scale=3), device, torch.float)


@pytest.mark.usefixtures("every_strategy")
@pytest.mark.parametrize("dtype", [torch.half, torch.float], ids=str)
def test_nan_spoils_its_own_sample_and_the_weight(device, dtype):
    floats, integers = random_problem(9, 3, 8, 6, 2)
    floats[0][3, 0, 1] = math.nan
    floats = [x.to(device, dtype) for x in floats]
    loss, input, weight, _ = with_gradients(
        seqfuse.linear_ctc_loss, floats, *integers, reduction="none"
    )
    assert loss.isnan().tolist() == input.isnan().any(0).any(1).tolist() == [True, False, False]
    assert weight.isnan().any()


@pytest.mark.usefixtures("every_strategy")
def test_the_twin_ignores_the_padding(device):
    floats, integers = random_problem(9, 4, 8, 6, 2)
    floats = [x.to(device, torch.double).requires_grad_() for x in floats]
    loss = partial(seqfuse.linear_ctc_loss, zero_infinity=True)
    want = torch.autograd.grad(loss(*floats, *integers), floats)
    assert floats[0].isnan().any()
    torch.testing.assert_close(torch.func.grad(loss, (0, 1, 2))(*floats, *integers), want)
    got = torch.autograd.grad(loss(*floats, *integers), floats, create_graph=True)
    torch.testing.assert_close(got, want)


def test_small_float16_probabilities_still_reach_the_weights(device):
    """Under a mean, each class outside the targets has a gradient below float16's least number."""
    floats, integers = random_problem(100, 8, 16, 6625, 40)
    floats = [
        floats[0].nan_to_num().abs().to(device).half(),
        *(x.to(device).half() / 9 for x in floats[1:]),
    ]
    integers = integers[0].clamp(1, 20), torch.full((8,), 100), torch.full((8,), 40)
    got = with_gradients(seqfuse.linear_ctc_loss, floats, *integers)[2]
    assert (
        relative_error(got[21:], with_gradients(stock, floats, *integers, exact=True)[2][21:])
        < 3e-3
    )


@pytest.mark.usefixtures("every_strategy")
def test_one_sequence(device):
    floats, (targets, *_) = random_problem(9, 1, 5, 7, 3)
    floats[0] = floats[0][:, 0]
    check(
        floats,
        (targets[0], torch.tensor(9), torch.tensor(3)),
        device,
        torch.float,
        reduction="none",
    )


@pytest.mark.parametrize("targets", [[[1, 1], [1, 2]], [[1, 2, 1], [1, 2, 0]]])
@pytest.mark.usefixtures("every_strategy")
def test_a_target_that_does_not_fit_has_an_infinite_loss_and_no_gradient(device, targets):
    floats = [torch.randn(shape, device=device) for shape in [(2, 2, 4), (3, 4), (3,)]]
    integers = torch.tensor(targets), [2, 2], [len(targets[0]), 2]
    loss, input, *rest = with_gradients(
        seqfuse.linear_ctc_loss, floats, *integers, reduction="none"
    )
    assert loss.isinf().tolist() == [True, False]
    assert input.any(0).any(1).tolist() == [False, True]
    assert all(gradient.isfinite().all() for gradient in rest)


@pytest.mark.parametrize("mask", [-1e4, -math.inf])
@pytest.mark.parametrize("dtype", [torch.half, torch.float], ids=str)
@pytest.mark.usefixtures("every_strategy")
def test_classes_masked_by_their_bias(device, dtype, mask):
    floats, (targets, *lengths) = random_problem(20, 3, 8, 600, 4)
    floats = [x.to(dtype) for x in floats]
    floats[2][8:] = mask
    integers = targets.clamp_max(7), *lengths
    got = with_gradients(
        seqfuse.linear_ctc_loss, [x.to(device) for x in floats], *integers, zero_infinity=True
    )
    want = with_gradients(
        stock, [floats[0], floats[1][:8], floats[2][:8]], *integers, exact=True, zero_infinity=True
    )
    assert not got[2][8:].any()
    assert (
        max(map(relative_error, [*got[:2], got[2][:8], got[3][:8]], want)) < GRADIENT_ERRORS[dtype]
    )


@pytest.mark.usefixtures("every_strategy")
def test_a_bad_label_is_named(device):
    floats = [torch.randn(shape, device=device) for shape in [(5, 2, 4), (3, 4), (3,)]]
    with pytest.raises(RuntimeError, match="linear_ctc_loss: targets has label 3 in sample 1"):
        seqfuse.linear_ctc_loss(*floats, torch.tensor([[1], [3]]), [5, 5], [1, 1])
