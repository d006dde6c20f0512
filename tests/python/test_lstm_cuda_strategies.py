"""Each GPU strategy of the LSTM, forced, against float64."""

from contextlib import contextmanager

import pytest
import torch

from lstm_reference import check_against_oracle, random_problem
from seqfuse import _plans

pytestmark = pytest.mark.cuda

TENSOR_CORE_DTYPES = [torch.float16, torch.bfloat16, torch.float32]
STRATEGIES = ["cluster", "polled", "stepwise"]


@contextmanager
def strategy_forced(strategy, **values):
    if strategy == "cluster" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a GPU with clusters")
    with _plans.forced("lstm", strategy, **values), _plans.recorded() as plans:
        yield plans
    assert plans
    assert all(strategy in plan for plan in plans), plans


# A hidden size for every compiled kernel of both passes, most of them with a partial last block.
KERNELS = [
    *[("cluster", hidden) for hidden in (3, 100, 250, 330, 512)],
    *[("polled", hidden) for hidden in (5, 257, 640, 1024, 1150)],
]


@pytest.mark.parametrize("dtype", TENSOR_CORE_DTYPES)
@pytest.mark.parametrize(("strategy", "hidden"), KERNELS)
def test_every_kernel(strategy, hidden, dtype):
    problem = random_problem(
        "cuda", dtype, 7, 27, 9, hidden, state=True, ragged=True, resets=True, bidirectional=True
    )
    for tiles in 1, 3:
        with strategy_forced(strategy,  tiles=tiles):
            check_against_oracle(**problem)


@pytest.mark.parametrize("dtype", TENSOR_CORE_DTYPES)
@pytest.mark.parametrize("layout", ["equal", "host lengths", "packed", "reverse"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_layout(strategy, layout, dtype):
    options = {
        "equal": {"bidirectional": True},
        "host lengths": {"ragged": True, "resets": True, "bidirectional": True},
        "packed": {"packed": True, "bidirectional": True},
        "reverse": {"ragged": True, "reverse": True, "bias": False, "batch_first": True},
    }[layout]
    problem = random_problem("cuda", dtype, 11, 37, 16, 72, state=True, **options)
    if layout == "host lengths":
        problem["lengths"] = problem["lengths"].cpu()
    with strategy_forced(strategy, tiles=2):
        check_against_oracle(**problem)
        check_against_oracle(**problem, losses=())
        check_against_oracle(**problem, losses=("c_n",))


@pytest.mark.parametrize(
    ("strategy", "hidden"),
    [("cluster", 90), ("cluster", 250), ("polled", 33), ("polled", 500)],
)
def test_every_exact_kernel(strategy, hidden):
    problem = random_problem(
        "cuda", torch.float32, 7, 27, 9, hidden, state=True, ragged=True, resets=True
    )
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        strategy_forced(strategy,  tiles=2),
    ):
        check_against_oracle(**problem, bound=2e-6)
