"""Forces one of the LSTM's GPU strategies."""

from contextlib import contextmanager

import pytest
import torch

from seqfuse import _plans

TENSOR_CORE_DTYPES = [torch.float16, torch.bfloat16, torch.float32]
STRATEGIES = ["solo", "cluster", "polled", "fused", "stepwise"]


@contextmanager
def strategy_forced(strategy, in_both=True, **values):
    """Unless `in_both`, one of the two passes may lack the kernel that `values` ask for."""
    if strategy == "cluster" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a GPU with clusters")
    with _plans.forced("lstm", strategy, **values), _plans.recorded() as plans:
        yield plans
    assert plans
    assert (all if in_both else any)(strategy in plan for plan in plans), plans
