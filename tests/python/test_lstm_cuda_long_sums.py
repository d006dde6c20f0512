"""cuBLAS can leave out the last terms of a long sum. Here those are the only ones that count."""

import pytest
import torch

import seqfuse
from lstm_strategies import TENSOR_CORE_DTYPES, strategy_forced
from support import relative_error

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("dtype", TENSOR_CORE_DTYPES)]


@pytest.mark.parametrize(("features", "hidden"), [(33, 64), (300, 300)])
def test_the_last_frame_reaches_the_weight_gradients(features, hidden, dtype):
    lstm = seqfuse.LSTM(features, hidden, bidirectional=True, device="cuda", dtype=dtype)
    x = torch.randn(1, 400 * 64, features, device="cuda", dtype=dtype)
    state = torch.randn(2, x.shape[1], hidden, device="cuda", dtype=dtype)

    def gradients(frames):
        output = lstm(x[:, frames], (state[:, frames], state[:, frames]))[0]
        parts = torch.autograd.grad(output[0, -1].sum(), list(lstm.parameters()))
        return torch.cat([part.flatten() for part in parts])

    for last in range(8 * 64, x.shape[1], 64):
        alone, in_batch = gradients(slice(last, last + 1)), gradients(slice(last + 1))
        assert relative_error(in_batch, alone) < 0.05, last


@pytest.mark.parametrize("strategy", ["direct", "solo"])
def test_the_last_feature_reaches_the_output(strategy, dtype):
    for features in range(8 * 64 + 8, 400 * 64, 3 * 64):
        lstm = seqfuse.LSTM(features, 32, bias=False, device="cuda", dtype=dtype)
        x = torch.zeros(1, 24, features, device="cuda", dtype=dtype)
        x[..., -1] = 1
        with torch.no_grad(), strategy_forced(strategy):
            assert lstm(x)[0].any(), features
