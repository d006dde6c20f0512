"""`rnnt_loss` and `joint_rnnt_loss` against float64."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import seqfuse
import transducer_reference as reference
from seqfuse import _plans
from support import DTYPES, relative_error, run_python
from transducer_reference import GRADIENT_ERRORS, random_joiner, random_logits, with_gradients

rnnt_losses = partial(seqfuse.rnnt_loss, reduction="none")
joint_losses = partial(seqfuse.joint_rnnt_loss, reduction="none")


def check(function, oracle, floats, integers, device, dtype, factor=1, **options):
    floats = [x if x is None else x.to(device, dtype) for x in floats]
    got = with_gradients(function, floats, *integers, **options)
    want = with_gradients(oracle, floats, *integers, exact=True, **options)
    assert got[0].dtype == torch.promote_types(dtype, torch.float32)
    assert all(gradient.dtype == dtype for gradient in got[1:])
    for ours, exact in zip(got, want, strict=True):
        assert relative_error(ours, exact) <= GRADIENT_ERRORS[dtype] * factor
    return got


def test_the_oracle_sums_over_every_path():
    logits, target = torch.randn(1, 4, 3, 5).double(), torch.tensor([[2, 0]])
    scores, paths = logits[0].log_softmax(2), []
    for emissions in itertools.combinations_with_replacement(range(4), 2):
        labels = sum(scores[t, u, target[0, u]] for u, t in enumerate(emissions))
        blanks = sum(scores[t, sum(when <= t for when in emissions), -1] for t in range(4))
        paths.append(labels + blanks)
    want = -torch.stack(paths).logsumexp(0)
    torch.testing.assert_close(reference.losses(logits, target, [4], [2])[0], want)


def draw_integers(draw, integers, device):
    dtype = draw(st.sampled_from([torch.int16, torch.int32, torch.int64]))
    return [x.to(draw(st.sampled_from(["cpu", device])), dtype) for x in integers]


lattices = st.tuples(st.integers(1, 4), st.integers(1, 20), st.integers(0, 20))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data())
def test_random_logits(device, dtype, data):
    classes = data.draw(st.integers(2, 40) | st.sampled_from([129, 1025]))
    options = {
        "blank": data.draw(st.sampled_from([-1, -2, 0, 1])),
        "fused_log_softmax": data.draw(st.booleans()),
        "fastemit": data.draw(st.sampled_from([0, 0.1])),
    }
    scale = data.draw(st.sampled_from([1, 4]))
    logits, integers = random_logits(*data.draw(lattices), classes, options["blank"], scale)
    integers = draw_integers(data.draw, integers, device)
    # In a lone cell that is nearly certain, the gradient is a small difference.
    factor = 30 if logits.shape[1] + logits.shape[2] < 6 else 1
    got = check(rnnt_losses, reference.losses, [logits], integers, device, dtype, factor, **options)
    assert not got[1].cpu()[logits.isnan()].any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data())
def test_random_joiners(device, dtype, data):
    sizes = st.integers(2, 40) | st.sampled_from([64, 529])
    options = {
        "blank": data.draw(st.sampled_from([-1, 0])),
        "activation": data.draw(st.sampled_from(["tanh", "relu"])),
        "fastemit": data.draw(st.sampled_from([0, 0.1])),
    }
    shape = *data.draw(lattices), data.draw(sizes), data.draw(sizes)
    floats, integers = random_joiner(*shape, options["blank"])
    floats[3] = floats[3] if data.draw(st.booleans()) else None
    integers = draw_integers(data.draw, integers, device)
    with _plans.forced("joint_rnnt_loss", **data.draw(reference.plans)):
        check(joint_losses, reference.joint_losses, floats, integers, device, dtype, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_trained_model_whose_posterior_lies_in_a_narrow_band(device, dtype):
    """The frames know which label is due, so most cells are left out of the backward pass."""
    frames, labels, classes = 60, 15, 18
    targets = torch.stack([torch.randperm(classes - 1)[:labels] for _ in range(2)])
    due = targets[:, torch.arange(frames) * labels // frames]
    encoded = F.one_hot(due, classes) * 2.0 + torch.randn(2, frames, classes) * 0.2 - 1
    predicted = F.one_hot(F.pad(targets, (1, 0), value=classes - 1), classes) * -2.0
    weight = torch.eye(classes) * 5
    floats = [encoded, predicted, weight, F.one_hot(torch.tensor(classes - 1)) * 5.0]
    integers = targets, [frames] * 2, [labels] * 2
    check(joint_losses, reference.joint_losses, floats, integers, device, dtype, factor=2)
    logits = F.linear((encoded[:, :, None] + predicted[:, None]).tanh(), *floats[2:])
    gradient = check(rnnt_losses, reference.losses, [logits], integers, device, dtype)[1]
    assert dtype == torch.double or gradient.any(3).float().mean() < 0.5


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", ["", "general"])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(4, 150, 60, 328, 1025), (12, 200, 70, 96, 30)], ids=str)
def test_more_tiles_than_the_gpu_has_blocks(shape, dtype, strategy):
    """Against our float64 kernels, which the other tests hold to the oracle."""
    floats, integers = random_joiner(*shape, scale=3)
    floats, integers = [x.to("cuda", dtype) for x in floats], [x.cuda() for x in integers]
    want = with_gradients(joint_losses, [x.double() for x in floats], *integers)
    with _plans.forced("joint_rnnt_loss", strategy, rows=2**15):
        got, again = (with_gradients(joint_losses, floats, *integers) for _ in range(2))
    assert all(
        relative_error(*pair) < GRADIENT_ERRORS[dtype] for pair in zip(got, want, strict=True)
    )
    assert all(map(torch.equal, got, again))


@pytest.mark.cuda
def test_logits_that_would_take_200_gigabytes():
    floats, integers = random_joiner(1, 100, 49, 64, 2**15 + 1)
    floats = [x.to("cuda", torch.bfloat16) for x in floats]

    def repeated(encoded, predicted, *layer):
        many = [x.expand(640, *x.shape[1:]) for x in (encoded, predicted, *integers)]
        return seqfuse.joint_rnnt_loss(*many[:2], *layer, *many[2:])

    got = with_gradients(repeated, floats)
    want = with_gradients(seqfuse.joint_rnnt_loss, [x.double() for x in floats], *integers)
    assert max(map(relative_error, got, want)) < GRADIENT_ERRORS[torch.bfloat16]


@pytest.mark.parametrize("classes", [5, 300])
def test_so_many_cells_that_a_warp_takes_several(device, classes):
    logits, integers = random_logits(6, 1500 // classes + 80, 40, classes, scale=3)
    check(rnnt_losses, reference.losses, [logits], integers, device, torch.float)


def test_five_thousand_frames_keep_their_accuracy(device):
    floats, integers = random_joiner(1, 5000, 40, 16, 12, scale=3)
    check(joint_losses, reference.joint_losses, floats, integers, device, torch.float)
    logits, integers = random_logits(1, 5000, 40, 12, scale=2)
    check(rnnt_losses, reference.losses, [logits], integers, device, torch.float)


def test_more_columns_than_a_block_has_threads(device):
    logits, integers = random_logits(2, 600, 560, 3)
    check(rnnt_losses, reference.losses, [logits], integers, device, torch.float)


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float).min, -math.inf])
def test_masked_scores(device, mask):
    logits, (targets, *lengths) = random_logits(3, 12, 5, 9)
    logits[..., 0] = mask
    logits[:, 1::3, :, 1:-1] = mask  # no label in these frames
    logits[0, 5, 2] = mask  # a whole cell
    integers = targets.clamp_min(1), *lengths
    if mask > -math.inf:
        check(rnnt_losses, reference.losses, [logits], integers, device, torch.float)
    else:  # the cell cannot be left, as if only its two arcs were masked
        got = with_gradients(rnnt_losses, [logits.to(device)], *integers)
        logits[0, 5, 2, 0] = 0
        want = with_gradients(reference.losses, [logits], *integers, exact=True)
        assert max(map(relative_error, got, want)) < 1e-5


def test_a_target_that_no_path_spells_has_no_gradient(device):
    logits = torch.randn(2, 4, 2, 3, device=device)
    logits[0, :, :, 1] = -math.inf
    loss, gradient = with_gradients(rnnt_losses, [logits], torch.ones(2, 1).long(), [4, 4], [1, 1])
    assert loss.isinf().tolist() == [True, False]
    assert gradient.isfinite().all()
    assert gradient.flatten(1).any(1).tolist() == [False, True]


@pytest.mark.parametrize("dtype", [torch.half, torch.float], ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_number_spoils_its_own_sample(device, dtype, value):
    floats, integers = random_joiner(3, 9, 4, 8, 6)
    floats[0][0, 3, 0] = value
    floats = [x.to(device, dtype) for x in floats]
    loss, encoded, *_ = with_gradients(joint_losses, floats, *integers, activation="relu")
    assert loss.isnan().tolist() == [True, False, False]
    assert encoded.isnan().flatten(1).any(1).tolist() == [True, False, False]


@pytest.mark.parametrize("dtype", [torch.half, torch.float], ids=str)
@pytest.mark.parametrize("on_host", [False, True])
def test_without_frames_only_the_empty_target_has_a_path(device, dtype, on_host):
    floats, (targets, *_) = random_joiner(2, 3, 1, 4, 5)
    lengths = torch.tensor([[0, 0], [1, 0]], device="cpu" if on_host else device)
    floats = [x.to(device, dtype) for x in floats]
    for encoded in floats[0], floats[0][:, :0]:
        loss, *gradients = with_gradients(joint_losses, [encoded, *floats[1:]], targets, *lengths)
        assert loss.tolist() == [math.inf, 0]
        assert not any(gradient.any() for gradient in gradients)


def test_an_empty_batch(device):
    floats = [torch.ones(shape, device=device) for shape in [(0, 3, 4), (0, 2, 4), (5, 4), (5,)]]
    loss, *gradients = with_gradients(joint_losses, floats, torch.ones(0, 1).long(), [], [])
    assert loss.shape == (0,)
    assert not any(gradient.any() for gradient in gradients)


def test_reductions_and_concatenated_targets(device):
    logits, (targets, *lengths) = random_logits(4, 7, 3, 5)
    logits = logits.to(device)
    each = rnnt_losses(logits, targets, *lengths)
    torch.testing.assert_close(
        seqfuse.rnnt_loss(logits, targets[targets >= 0], *lengths), each.mean()
    )
    torch.testing.assert_close(
        seqfuse.rnnt_loss(logits, targets, *lengths, reduction="sum"), each.sum()
    )


def test_the_clamp_comes_before_the_upstream_gradient(device):
    logits, integers = random_logits(3, 7, 3, 5)
    logits = logits.to(device).requires_grad_()
    (free,) = torch.autograd.grad(rnnt_losses(logits, *integers).sum(), logits)
    upstream = torch.tensor([-2, 0, 0.25], device=device)
    (got,) = torch.autograd.grad(rnnt_losses(logits, *integers, clamp=0.1), logits, upstream)
    assert free.abs().max() > 0.1
    torch.testing.assert_close(got, free.clamp(-0.1, 0.1) * upstream.view(3, 1, 1, 1))


@pytest.mark.parametrize("options", [{}, {"clamp": 0.05}, {"fused_log_softmax": False, "blank": 0}])
def test_it_stands_in_for_torchaudio(device, options):
    functional = pytest.importorskip("torchaudio.functional", exc_type=(ImportError, OSError))
    logits, integers = random_logits(3, 9, 4, 7, options.get("blank", -1))
    logits = logits.nan_to_num().log_softmax(3)
    integers = [x.clamp_min(0).int() for x in integers]
    got = with_gradients(seqfuse.rnnt_loss, [logits.to(device)], *integers, **options)
    # Its CUDA kernel seems to clamp only from below.
    want = with_gradients(functional.rnnt_loss, [logits], *integers, **options)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, check_device=False)


@pytest.mark.cuda
def test_float16_with_pytorch_s_switch_for_float16_sums(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    floats, integers = random_joiner(2, 9, 4, 16, 12)
    with _plans.forced("joint_rnnt_loss", "general"):
        check(joint_losses, reference.joint_losses, floats, integers, "cuda", torch.half, factor=3)


@pytest.mark.cuda
def test_every_strategy_drops_the_same_features():
    floats, integers = random_joiner(3, 30, 9, 72, 40)
    results = []
    for dtype in torch.half, torch.double:
        torch.manual_seed(0)
        own = [x.half().to("cuda", dtype) for x in floats]
        results.append(with_gradients(joint_losses, own, *integers, dropout=0.3))
    assert all(relative_error(*pair) < 3e-3 for pair in zip(*results, strict=True))


def test_dropout_draws_from_pytorch_s_generator_and_backward_draws_the_same(device):
    floats, integers = random_joiner(2, 9, 4, 24, 6)
    floats = [x.nan_to_num().to(device, torch.double).requires_grad_() for x in floats]

    def run(*floats, seed=0):
        torch.manual_seed(seed)
        return joint_losses(*floats, *integers, dropout=0.3)

    assert torch.autograd.gradcheck(run, floats, fast_mode=True)
    assert not torch.equal(run(*floats), run(*floats, seed=1))


@pytest.mark.parametrize("dropout", [0.25, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float], ids=str)
def test_dropout_keeps_its_share_of_each_feature_and_frame(device, dropout, dtype):
    """With one column, each kept feature shows in the gradient of its frame."""
    encoded = torch.zeros(4, 500, 100, dtype=dtype, device=device)
    floats = [encoded, encoded[:, :1], torch.eye(2, 1).expand(2, 100).to(encoded), None]
    integers = torch.ones(4, 0).long(), [500] * 4, [0] * 4
    summed = partial(seqfuse.joint_rnnt_loss, reduction="sum", dropout=dropout)
    gradient = with_gradients(summed, floats, *integers)[1].flatten(0, 1)
    kept = (gradient != 0).float()
    assert abs(kept.mean() - (1 - dropout)) < 0.005
    assert (kept.mean(0) - (1 - dropout)).abs().max() < 0.05
    assert (kept.mean(1) - (1 - dropout)).abs().max() < 0.25
    for earlier, later in (kept[1:], kept[:-1]), (kept[:, 1:], kept[:, :-1]):
        assert abs((earlier * later).mean() - (1 - dropout) ** 2) < 0.005
    assert gradient.max().item() == pytest.approx(0.25 / 0.75 if dropout < 1 else 0, rel=0.01)


@pytest.mark.parametrize("needed", range(4))
@pytest.mark.parametrize("dtype", [torch.half, torch.float], ids=str)
def test_one_gradient_alone(device, dtype, needed):
    floats, integers = random_joiner(2, 9, 4, 8, 6)
    floats = [x.to(device, dtype) for x in floats]
    want = with_gradients(seqfuse.joint_rnnt_loss, floats, *integers)[1 + needed]
    loss = seqfuse.joint_rnnt_loss(
        *(x.requires_grad_(i == needed) for i, x in enumerate(floats)), *integers
    )
    torch.testing.assert_close(torch.autograd.grad(loss / 2, floats[needed])[0], want)


def test_the_twin_has_fastemit_and_ignores_the_padding(device):
    floats, integers = random_joiner(3, 6, 3, 5, 4)
    floats = [x.to(device, torch.double).requires_grad_() for x in floats]
    loss = seqfuse.joint_rnnt_loss(*floats, *integers, fastemit=0.5)
    got = torch.autograd.grad(loss, floats, create_graph=True)
    torch.testing.assert_close(got, torch.autograd.grad(loss, floats))
    with pytest.raises(NotImplementedError, match="no dropout"):
        torch.autograd.grad(
            seqfuse.joint_rnnt_loss(*floats, *integers, dropout=0.1), floats, create_graph=True
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logit_lengths": [5, 6]}, "logit_lengths is 6 for sample 1"),
        ({"target_lengths": [-1, 1]}, "target_lengths is -1 for sample 0"),
        (
            {"target_lengths": [1, 3]},
            r"target_lengths is 3 for sample 1, but needs to be in \[0, 2\]",
        ),
        ({"targets": torch.tensor([[0, 1, 2], [3, 0, 0]])}, "label 3 in sample 1"),
        ({"targets": torch.tensor([[0, 4, 2], [0, 0, 0]])}, "label 4 in sample 0"),
        ({"blank": -5}, "blank is -5"),
        ({"predicted": torch.ones(2, 3, 7)}, r"predicted has shape \[2, 3, 7\]"),
        ({"weight": torch.ones(4, 6).half()}, "weight has dtype Half"),
        ({"bias": torch.ones(3)}, "bias has shape"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
        ({"dropout": 1.5}, "dropout is 1.5"),
        ({"fastemit": -1}, "fastemit is -1"),
        ({"reduction": "batch"}, "reduction is 'batch'"),
    ],
)
def test_a_bad_argument_is_named(device, change, message):
    arguments = {
        "encoded": torch.ones(2, 5, 6),
        "predicted": torch.ones(2, 3, 6),
        "weight": torch.ones(4, 6),
        "bias": None,
        "targets": torch.tensor([[0, 1, 9], [2, 0, 0]]),
        "logit_lengths": [5, 2],
        "target_lengths": [2, 1],
    } | change
    for name in ("encoded", "predicted", "weight", "bias"):
        arguments[name] = arguments[name] if arguments[name] is None else arguments[name].to(device)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=f"rnnt_loss: .*{message}"):
        seqfuse.joint_rnnt_loss(**arguments)


@pytest.mark.cuda
def test_a_bad_length_on_the_gpu_is_an_assert_that_names_the_sample():
    run = run_python(
        "import torch, seqfuse; torch.set_default_device('cuda')\n"
        "integers = torch.zeros(2, 3).long(), torch.tensor([4, 4]), torch.tensor([1, 3])\n"
        "print(seqfuse.rnnt_loss(torch.ones(2, 4, 3, 5), *integers).item())"
    )
    assert run.returncode != 0
    assert "rnnt_loss: target_lengths is 3 for sample 1" in run.stdout + run.stderr
