"""float32 products of the LSTM from scaled float16 operands, forced, against float64."""

import copy

import pytest
import torch

import seqfuse
from lstm_reference import check_against_oracle, random_problem
from lstm_strategies import strategy_forced
from support import relative_error

pytestmark = pytest.mark.cuda

LAYOUTS = {
    "equal": {"bidirectional": True},
    "device lengths": {"ragged": True, "resets": True, "bidirectional": True},
    "host lengths": {"ragged": True, "reverse": True, "num_layers": 2},
    "packed": {"packed": True},
    "projection": {"ragged": True, "proj_size": 21, "bidirectional": True},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("features", "hidden"), [(9, 70), (16, 600)])
@pytest.mark.parametrize("strategy", ["polled", "stepwise"])
def test_every_layout(strategy, features, hidden, layout):
    problem = random_problem(
        "cuda", torch.float32, 6, 19, features, hidden, state=True, **LAYOUTS[layout]
    )
    if layout == "host lengths":
        problem["lengths"] = problem["lengths"].cpu()
    with strategy_forced(strategy, scaled=1) as plans:
        check_against_oracle(**problem)
    assert "scaled_gradients" in plans[-1]
    assert ("scaled_steps" in plans[0]) == (strategy == "stepwise")


def gradients(lstm, x, upstream, **options):
    x = x.detach().requires_grad_()
    output = lstm(x, **options)[0]
    return torch.autograd.grad(output, [x, lstm.weight_ih_l0, lstm.weight_hh_l0], upstream)


@pytest.mark.parametrize("overall", [2.0**-60, 1.0, 2.0**60])
def test_each_sample_and_each_feature_keeps_its_precision(overall):
    lstm = seqfuse.LSTM(5, 40, device="cuda")
    sizes = torch.logspace(-6, 6, 5, device="cuda")
    with torch.no_grad():
        lstm.weight_ih_l0 /= sizes
    x = torch.randn(9, 5, 5, device="cuda") * sizes
    upstream = torch.randn(9, 5, 40, device="cuda") * sizes[:, None] * overall
    want = gradients(copy.deepcopy(lstm).double(), x.double(), upstream.double())
    with strategy_forced("stepwise", scaled=1):
        got = gradients(lstm, x, upstream)
    for i in range(5):
        assert relative_error(got[1][:, i], want[1][:, i]) < 2e-3
        for sample in range(5):
            assert relative_error(got[0][:, sample, i], want[0][:, sample, i]) < 5e-3
    assert relative_error(got[2], want[2]) < 2e-3


@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
def test_a_non_finite_gradient_stays_in_its_sample_and_reaches_the_weights(spoiler):
    lstm = seqfuse.LSTM(8, 40, device="cuda")
    x, upstream = torch.randn(4, 3, 8, device="cuda"), torch.randn(4, 3, 40, device="cuda")
    with strategy_forced("stepwise", scaled=1):
        clean = gradients(lstm, x, upstream)
        upstream[2, 1, 7] = spoiler
        spoiled = gradients(lstm, x, upstream)
    assert torch.equal(spoiled[0][:, ::2], clean[0][:, ::2])
    assert not any(gradient.isfinite().all() for gradient in spoiled)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_empty_sequences_give_zero_gradients(device):
    lstm = seqfuse.LSTM(8, 40, device="cuda")
    x, upstream = torch.randn(4, 3, 8, device="cuda"), torch.randn(4, 3, 40, device="cuda")
    with strategy_forced("stepwise", scaled=1):
        got = gradients(lstm, x, upstream, lengths=torch.zeros(3, dtype=torch.long, device=device))
    assert not any(gradient.any() for gradient in got)
