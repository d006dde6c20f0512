"""The large-batch kernels, forced, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recurrent_reference import CELLS, check_against_oracle, random_problem, rotating_cells
from recurrent_strategies import TENSOR_CORE_DTYPES, strategy_forced
from seqfuse import _plans

pytestmark = pytest.mark.cuda

LAYOUTS = {
    "equal": {},
    "resets": {"resets": True, "state": True},
    "device lengths": {"ragged": True, "resets": True, "state": True, "bidirectional": True},
    "host lengths": {"ragged": True, "resets": True, "state": True, "bidirectional": True},
    "packed": {"packed": True, "state": True, "bidirectional": True},
    "reverse": {"ragged": True, "reverse": True, "bias": False, "batch_first": True},
}


def check(cell, dtype, sizes, layout, strategy="throughput", **choices):
    problem = random_problem("cuda", dtype, *sizes, cell=cell, **LAYOUTS[layout])
    if layout == "host lengths":
        problem["lengths"] = problem["lengths"].cpu()
    only = "forward" if strategy == "streamed" else None
    with strategy_forced(strategy, only, cell=cell, **choices):
        check_against_oracle(**problem)
        check_against_oracle(**problem, losses=())


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", TENSOR_CORE_DTYPES)
@pytest.mark.parametrize("members", [16, 24, 32])
def test_every_kernel(members, dtype, cell):
    check(cell, dtype, (6, 83, 40, 128), "equal", members=members, tiles=1, fused_input=1)
    check(cell, dtype, (5, 83, 9, 75), "host lengths", members=members, tiles=2, fused_input=0)


@rotating_cells(hidden=[200, 384, 509], layout=LAYOUTS, dtype=[torch.float16, torch.bfloat16])
def test_weights_beyond_the_registers(hidden, layout, dtype, cell):
    check(cell, dtype, (5, 45, 70, hidden), layout, members=16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("state_dtype", TENSOR_CORE_DTYPES)
def test_a_strided_state_of_another_dtype(state_dtype, dtype):
    problem = random_problem("cuda", torch.float32, 4, 45, 24, 72, state=True, bidirectional=True)
    problem["hx"] = tuple(part.to(state_dtype).mT.contiguous().mT for part in problem["hx"])
    with torch.autocast("cuda", dtype), strategy_forced("throughput"):
        check_against_oracle(**problem, bound=1.5e-2)


@pytest.mark.parametrize("cell", CELLS[2:])
def test_the_widest_float32_rnn(cell):
    check(cell, torch.float32, (4, 45, 30, 381), "device lengths", members=16)


def test_more_teams_than_the_device_holds():
    check("lstm", torch.float16, (3, 2500, 16, 192), "resets", members=16)


@settings(max_examples=30)
@given(
    st.sampled_from(CELLS),
    st.sampled_from(TENSOR_CORE_DTYPES),
    st.tuples(st.integers(1, 9), st.integers(1, 150), st.integers(1, 70), st.integers(9, 190)),
    st.sampled_from(list(LAYOUTS)),
    st.integers(1, 2),
    st.integers(0, 1),
)
def test_random_layers(cell, dtype, sizes, layout, tiles, fused):
    check(cell, dtype, sizes, layout, tiles=tiles, fused_input=fused)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", TENSOR_CORE_DTYPES)
@pytest.mark.parametrize("members", [16, 32, 64])
def test_every_streamed_kernel(members, dtype, cell):
    check(cell, dtype, (6, 83, 40, 64), "equal", "streamed", members=members)
    hidden = 91 if members == 64 else 151  # within any card's shared memory
    check(cell, dtype, (5, 83, 9, hidden), "host lengths", "streamed", members=members)


@settings(max_examples=30)
@given(
    st.sampled_from(CELLS),
    st.sampled_from(TENSOR_CORE_DTYPES),
    st.tuples(st.integers(1, 9), st.integers(1, 150), st.integers(4, 70), st.integers(9, 300)),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from([64 * 1024, 100 * 1024, 164 * 1024]),
)
def test_random_streamed_layers(cell, dtype, sizes, layout, shared_bytes):
    shared_bytes *= dtype.itemsize // 2
    check(cell, dtype, sizes, layout, "streamed", shared_bytes=shared_bytes)


@pytest.mark.parametrize("cell", CELLS[:2])
def test_a_card_without_wgmma_fuses_a_large_batch_s_input(cell):
    problem = random_problem("cuda", torch.float16, 12, 4000, 32, 128, cell=cell, ragged=True)
    with _plans.forced(cell, "", architecture=80), _plans.recorded() as plans:
        check_against_oracle(**problem)
    assert "streamed" in plans[0]
