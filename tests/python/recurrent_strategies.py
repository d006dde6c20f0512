"""Forces one of the recurrent layers' GPU strategies."""

from contextlib import contextmanager

import pytest
import torch

from seqfuse import _plans

TENSOR_CORE_DTYPES = [torch.float16, torch.bfloat16, torch.float32]
STRATEGIES = ["solo", "cluster", "polled", "throughput", "fused", "stepwise"]
STRATEGIES_OF_EQUAL_LENGTHS = [*STRATEGIES, "direct"]


def is_available(strategy):
    capability = torch.cuda.get_device_capability()
    return {"cluster": capability >= (9, 0), "throughput": capability == (9, 0)}.get(strategy, True)


def has_persistent_forward(cell, dtype, hidden, units=16):
    is_limited = (cell, dtype) == ("rnn_relu", torch.float32)
    return not is_limited or (torch.backends.cudnn.allow_tf32 and hidden <= 1280 and units != 24)


@contextmanager
def strategy_forced(strategy, only=None, *, cell="lstm", **values):
    """Every pass must take `strategy`, or with `only`, every "forward" or "backward" one."""
    if not is_available(strategy):
        pytest.skip(f"this GPU has no {strategy} strategy")
    with _plans.forced(cell, strategy, **values), _plans.recorded() as plans:
        yield plans
    checked = [plan.split(": ")[-1].split() for plan in plans if only in {None, plan.split()[1]}]
    wanted = {f"{name}={values[name]}" for name in ("units", "members") if name in values}
    assert checked
    assert all(words[0] == strategy and wanted <= set(words) for words in checked), plans
