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
from support import DTYPES, relative_error, run_python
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
@pytest.mark.parametrize("dtype", [torch.half, torch.double], ids=str)
def test_the_twin_ignores_the_padding(device, dtype):
    floats, integers = random_problem(9, 4, 8, 11, 2)
    floats = [x.to(device, dtype).requires_grad_() for x in floats]
    loss = partial(seqfuse.linear_ctc_loss, zero_infinity=True)
    want = torch.autograd.grad(loss(*floats, *integers), floats)
    assert floats[0].isnan().any()
    transformed = torch.func.grad(loss, (0, 1, 2))(*floats, *integers)
    twin = torch.autograd.grad(loss(*floats, *integers), floats, create_graph=True)
    for got in transformed, twin:
        assert max(map(relative_error, got, want)) < GRADIENT_ERRORS[dtype]


def test_added_classes_survive_compiling_and_a_second_derivative(device):
    floats, integers = random_problem(9, 4, 8, 11, 2)
    floats = [x.nan_to_num().to(device, torch.half) for x in floats]
    integers = [x.to(device) for x in integers]
    loss = partial(seqfuse.linear_ctc_loss, zero_infinity=True)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(*(with_gradients(f, floats, *integers) for f in (compiled, loss)))

    def penalty(input, *rest):
        return torch.autograd.grad(loss(input, *rest), input, create_graph=True)[0].square().sum()

    got, want = (with_gradients(penalty, floats, *integers, exact=x) for x in (False, True))
    assert max(map(relative_error, got, want)) < 1e-2


@pytest.mark.parametrize(
    ("frames", "features", "classes", "is_stored"),
    [(5, 8, 256, True), (5, 8, 257, False), (5, 512, 1025, True), (2**14, 257, 1025, False)],
)
def test_only_small_logits_are_stored(device, frames, features, classes, is_stored):
    input, weight = (torch.zeros(rows, features, device=device) for rows in (frames, classes))
    with _plans.recorded() as plans:
        seqfuse.linear_ctc_loss(input, weight, None, torch.tensor([1]), [5], [1])
    assert ("stored" in plans[0]) == is_stored


@pytest.mark.cuda
def test_logits_that_would_take_200_gigabytes():
    floats, integers = random_problem(500, 1, 64, 2**15 + 1, 20)
    floats = [x.to("cuda", torch.bfloat16) for x in floats]

    def repeated(input, *layer):
        many = (x.expand(6400, *x.shape[1:]) for x in integers)
        return seqfuse.linear_ctc_loss(input.expand(-1, 6400, -1), *layer, *many)

    got = with_gradients(repeated, floats)
    want = with_gradients(seqfuse.linear_ctc_loss, [x.double() for x in floats], *integers)
    assert max(map(relative_error, got, want)) < GRADIENT_ERRORS[torch.bfloat16]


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
@pytest.mark.parametrize("dtype", [torch.half, torch.float], ids=str)
def test_a_bad_label_is_named(device, dtype):
    floats = [torch.randn(shape, device=device).to(dtype) for shape in [(5, 2, 4), (9, 4), (9,)]]
    with pytest.raises(RuntimeError, match="linear_ctc_loss: targets has label 9 in sample 1"):
        seqfuse.linear_ctc_loss(*floats, torch.tensor([[1], [9]]), [5, 5], [1, 1])


@pytest.mark.cuda
def test_a_label_among_the_added_classes_is_an_assert_on_the_gpu():
    run = run_python(
        "import torch, seqfuse; torch.set_default_device('cuda')\n"
        "floats = torch.ones(5, 2, 4).half(), torch.ones(9, 4).half(), None\n"
        "integers = torch.tensor([[1], [9]]), torch.tensor([5, 5]), torch.tensor([1, 1])\n"
        "print(seqfuse.linear_ctc_loss(*floats, *integers).item())"
    )
    assert run.returncode != 0
    assert "ctc_loss: targets has label 9 in sample 1" in run.stdout + run.stderr
