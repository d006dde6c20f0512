import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import seqfuse
from ctc_reference import (
    all_paths,
    check_against_stock,
    loss_and_gradient,
    random_problem,
    tiny_problems,
    total_score,
)
from seqfuse import _plans
from support import DTYPES, public_vectors, relative_error, vector_tensor


def uniform(steps, device, batch=1):
    return torch.zeros(steps, batch, 3, device=device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(50, 5, 28, 20), (33, 3, 1025, 9), (150, 2, 7, 70)])
def test_matches_float64(device, dtype, shape):
    check_against_stock(random_problem(device, *shape, dtype))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("blank", [0, 4, 10])
def test_reductions_and_blanks(device, reduction, blank):
    check_against_stock(random_problem(device, 24, 40, 11, 8, blank=blank), blank, reduction)


@given(
    steps=st.integers(1, 140),
    batch=st.integers(1, 4),
    classes=st.integers(2, 300),
    labels=st.integers(0, 100),
    scale=st.sampled_from([0.1, 1, 8]),
)
def test_random_shapes(device, steps, batch, classes, labels, scale):
    check_against_stock(random_problem(device, steps, batch, classes, labels, scale=scale))


@given(problem=tiny_problems(), normalize=st.booleans())
def test_equals_the_sum_over_all_paths(device, problem, normalize):
    scores, blank, target = problem
    used = scores.log_softmax(1) if normalize else scores
    paths = all_paths(used, blank)[target]
    want = torch.zeros_like(scores)
    for score, path in paths:
        want[range(len(path)), path] -= math.exp(score - total_score(paths))
    if normalize and paths:
        want += used.exp()
    arguments = torch.tensor(target, dtype=torch.long), len(scores), len(target), blank, "sum"
    for dtype, error in [(torch.double, 1e-12), (torch.float, 1e-5)]:
        loss, gradient = loss_and_gradient(
            scores.to(device, dtype), *arguments, normalize=normalize
        )
        assert loss.item() == pytest.approx(-total_score(paths), rel=error, abs=error)
        torch.testing.assert_close(gradient.cpu().double(), want, rtol=0, atol=error)


@pytest.mark.parametrize("labels", [255, 256, 640, 1100])
def test_many_labels(device, labels):
    check_against_stock(random_problem(device, 2500, 1, 30, labels))


def test_targets_that_just_fit(device):
    for labels in [7, 8, 15, 16, 31, 32, 33, 54, 55, 64, 300]:
        logits, _, frames, counts = random_problem(device, labels, 1, 5, labels)
        check_against_stock((logits, 1 + torch.arange(labels)[None] % 4, frames, counts))


@pytest.mark.parametrize(("steps", "labels", "scale"), [(10_000, 1, 0), (20_000, 150, 1)])
def test_long_inputs_keep_their_gradient(device, steps, labels, scale):
    check_against_stock(random_problem(device, steps, 1, 30, labels, scale=scale))


def test_paths_far_below_the_best_state_count(device):
    check_against_stock(random_problem(device, 200, 3, 20, 80, scale=300))


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float).min])
def test_masked_classes(device, mask):
    logits, *integers = random_problem(device, 60, 3, 9, 10)
    logits[::3, :, 1::2] = mask
    check_against_stock((logits, *integers))


def test_without_normalizing_the_gradient_is_minus_the_posterior(device):
    log_probs = uniform(1, device).log_softmax(2)
    loss, gradient = loss_and_gradient(log_probs, torch.tensor([1]), [1], [1], normalize=False)
    assert loss.item() == pytest.approx(math.log(3))
    assert gradient.flatten().tolist() == [0, -1, 0]


@pytest.mark.parametrize("offset", [0, 1000, -1000])
def test_without_normalizing_the_loss_is_stock_s(device, offset):
    logits, targets, *lengths = random_problem(device, 40, 4, 50, 6)
    logits += offset
    want = F.ctc_loss(logits.double(), targets.clamp_min(0), *lengths, reduction="none")
    logits = F.pad(logits, (0, 1), value=math.nan)  # a class that no target has
    got = seqfuse.ctc_loss(logits, targets, *lengths, reduction="none", normalize=False)
    assert relative_error(got, want) < 1e-6


def test_minus_infinity(device):
    logits = torch.tensor([[0, 0, -math.inf]], device=device)
    loss, gradient = loss_and_gradient(logits, torch.tensor([1]), 1, 1)
    assert loss.item() == pytest.approx(math.log(2))
    assert gradient[0].tolist() == pytest.approx([0.5, -0.5, 0])
    loss, gradient = loss_and_gradient(logits - math.inf, torch.tensor([1]), 1, 1)
    assert (loss.item(), gradient.any().item()) == (math.inf, False)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_targets_that_cannot_fit_and_empty_ones(device, zero_infinity):
    targets = torch.tensor([[1, 1, 0], [1, 2, 1], [0, 0, 0], [1, 0, 0], [0, 0, 0]])
    lengths = [2, 2, 2, 0, 0], [2, 3, 0, 1, 0]
    loss, gradient = loss_and_gradient(
        uniform(2, device, 5), targets, *lengths, 0, "none", zero_infinity
    )
    infinite = 0 if zero_infinity else math.inf
    assert loss.tolist() == pytest.approx([infinite, infinite, 2.1972246, infinite, 0])
    assert not gradient[:, [0, 1, 3, 4]].any()
    assert gradient[:, 2].flatten().tolist() == pytest.approx([-2 / 3, 1 / 3, 1 / 3] * 2)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_is_ignored_in_padding_and_stays_in_its_sample(device, normalize, bad):
    logits = uniform(3, device, 2)
    logits[1, :, 1] = bad
    arguments = torch.tensor([1, 1]), [1, 2], [1, 1], 0, "none", True
    loss, gradient = loss_and_gradient(logits, *arguments, normalize=normalize)
    assert loss.isnan().tolist() == [False, True]
    assert gradient.isnan().all(2).tolist() == [[False, True], [False, True], [False, False]]
    assert not gradient[1:, 0].any() and not gradient[2].any()


def test_empty_tensors(device):
    nothing = torch.zeros(0, dtype=torch.long)
    for reduction, want in [("none", []), ("sum", 0)]:
        loss, gradient = loss_and_gradient(uniform(4, device, 0), nothing, [], [], 0, reduction)
        assert (loss.tolist(), gradient.shape) == (want, (4, 0, 3))
    loss, gradient = loss_and_gradient(uniform(0, device, 2), nothing, [0, 0], [0, 0])
    assert (loss.item(), gradient.shape) == (0, (0, 2, 3))


def test_every_form_of_the_targets_gives_the_same_bits(device):
    logits, targets, frames, counts = random_problem(device, 70, 6, 20, 30)
    want = loss_and_gradient(logits, targets, frames, counts, zero_infinity=True)
    forms = [targets, targets.int(), targets.to(torch.int8), targets.T.contiguous().T]
    for form in [*forms, targets[targets >= 0]]:
        for labels in (form, form.cpu()):
            for lengths in [(frames, counts.short()), (frames.tolist(), counts.cpu().int())]:
                got = loss_and_gradient(logits, labels, *lengths, zero_infinity=True)
                assert torch.equal(got[0], want[0]) and torch.equal(got[1], want[1])


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
def test_strides_and_alignment(device, dtype):
    logits, *integers = random_problem(device, 20, 3, 203, 5, dtype)
    batch_first = logits.transpose(0, 1).contiguous().transpose(0, 1)
    channels_first = logits.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    offset = F.pad(logits, (1, 2))[..., 1:-2]
    for view in (batch_first, channels_first, offset, logits[:, :1].expand_as(logits)):
        check_against_stock((view, *integers))
    assert loss_and_gradient(batch_first, *integers)[1].stride() == batch_first.stride()


def test_repeats_bit_for_bit_with_and_without_a_gradient(device):
    problem = random_problem(device, 400, 9, 6, 140)
    loss, gradient = loss_and_gradient(*problem, zero_infinity=True)
    assert torch.equal(seqfuse.ctc_loss(*problem, zero_infinity=True), loss)
    for _ in range(20):
        again = loss_and_gradient(*problem, zero_infinity=True)
        assert torch.equal(again[0], loss) and torch.equal(again[1], gradient)


def test_each_sample_takes_its_own_upstream_gradient_twice(device):
    logits, *integers = random_problem(device, 20, 3, 6, 4)
    loss = seqfuse.ctc_loss(logits.requires_grad_(), *integers, reduction="none")
    factors = torch.tensor([2.0**-60, -3, 2.0**60], device=device)
    (plain,) = torch.autograd.grad(loss.sum(), logits, retain_graph=True)
    (scaled,) = torch.autograd.grad(loss, logits, factors)
    torch.testing.assert_close(scaled / factors[:, None], plain)


def test_module_and_one_sequence(device):
    logits, targets, frames, counts = random_problem(device, 20, 1, 6, 4, blank=2)
    arguments = logits[:, 0].log_softmax(1), targets[0], frames[0], counts[0]
    module = seqfuse.CTCLoss(2, "none", True)
    assert isinstance(module, torch.nn.CTCLoss)
    torch.testing.assert_close(module(*arguments), torch.nn.CTCLoss(2, "none", True)(*arguments))


def test_a_large_batch(device):
    check_against_stock(random_problem(device, 3, 65_537, 4, 2))


@pytest.mark.parametrize("vector", public_vectors("ctc_loss", "ctc_posterior"))
def test_public_vectors(device, vector):
    inputs, expected = vector["inputs"], vector["expected"]
    scores = vector_tensor(inputs.get("logits", inputs["log_probs"]), torch.float, device)
    lengths = inputs["input_lengths"], inputs["target_lengths"]
    arguments = torch.tensor(inputs["targets"]), *lengths, inputs["blank"], "none"
    loss, gradient = loss_and_gradient(scores, *arguments, normalize="posterior" not in expected)
    got = {"loss": loss, "grad_logits": gradient, "posterior": -gradient}
    for name, values in expected.items():
        want = vector_tensor(values, torch.float, device)
        torch.testing.assert_close(got[name], want, rtol=0, atol=vector["atol"])


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float, torch.double])
@pytest.mark.parametrize(
    ("strategy", "values"),
    [
        ("by_class", {"lanes": 1, "warps": 1, "gradient_warps": 1, "range": 37}),
        ("by_class", {"lanes": 64, "warps": 8, "gradient_warps": 8}),
        ("by_label", {"lanes": 8, "warps": 2, "gradient_warps": 3, "range": 1}),
        ("by_label", {"lanes": 256, "warps": 3, "gradient_warps": 4, "range": 400}),
    ],
)
def test_forced_plans(dtype, strategy, values):
    with _plans.forced("ctc_loss", strategy, **values), _plans.recorded() as plans:
        check_against_stock(random_problem("cuda", 230, 5, 601, 130, dtype))
    assert strategy in plans[0]
    assert f"gradient_warps={values['gradient_warps']}" in plans[1]


@pytest.mark.cuda
def test_more_distinct_labels_than_a_block_can_hash():
    logits, *integers = random_problem("cuda", 5200, 1, 9000, 5000)
    reference = logits.double().requires_grad_()
    F.ctc_loss(reference.log_softmax(2), *integers).backward()
    assert relative_error(loss_and_gradient(logits, *integers)[1], reference.grad) < 1e-5


@pytest.mark.cuda
def test_blocks_that_wait_for_each_other_repeat_bit_for_bit():
    problem = random_problem("cuda", 700, 300, 9, 280)  # more strips than fit on the GPU at once
    want = loss_and_gradient(*problem, zero_infinity=True)
    with _plans.forced("ctc_loss", warps=1):
        for _ in range(25):
            got = loss_and_gradient(*problem, zero_infinity=True)
            assert torch.equal(got[0], want[0]) and torch.equal(got[1], want[1])
