"""Stacks whose layers run at once, a chunk of steps apart."""

import contextlib
import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from enable_support import assert_like_stock
from recurrent_reference import (
    CELLS,
    check_against_oracle,
    make_layer,
    random_problem,
    rotating_cells,
)
from recurrent_strategies import TENSOR_CORE_DTYPES, strategy_forced
from seqfuse import _plans
from support import relative_error

pytestmark = pytest.mark.cuda


@contextlib.contextmanager
def pipelined(cell, strategy="polled", chunks=3):
    with strategy_forced(strategy, cell=cell, chunks=chunks) as plans:
        yield
    assert any("chunk=" in plan for plan in plans)


def gradients(layer, x, run=None, **options):
    loss = (run or layer)(x)[0].float().square().sum()
    return torch.autograd.grad(loss, [x, *layer.parameters()], **options)


def stack_and_input(cell, dtype=torch.half, steps=12):
    layer = make_layer(cell, 9, 40, num_layers=3, device="cuda", dtype=dtype)
    return layer, torch.randn(steps, 5, 9, device="cuda", dtype=dtype, requires_grad=True)


@rotating_cells(strategy=["solo", "cluster", "polled"], dtype=TENSOR_CORE_DTYPES, hidden=[33, 96])
def test_every_exchange(strategy, dtype, hidden, cell):
    problem = random_problem("cuda", dtype, 9, 11, 9, hidden, cell=cell, num_layers=3, state=True)
    with pipelined(cell, strategy):
        for losses in ("output", "h_n", "c_n"), ("h_n",), ():
            check_against_oracle(**problem, losses=losses)


@settings(max_examples=12)
@given(
    st.sampled_from(CELLS),
    st.sampled_from(TENSOR_CORE_DTYPES),
    st.tuples(st.integers(2, 13), st.integers(1, 20), st.integers(1, 40), st.integers(9, 150)),
    st.fixed_dictionaries(dict.fromkeys(["state", "bias", "batch_first"], st.booleans())),
    st.integers(2, 4),
    st.integers(2, 7),
)
def test_random_stacks(cell, dtype, sizes, options, layers, chunks):
    problem = random_problem("cuda", dtype, *sizes, cell=cell, num_layers=layers, **options)
    with pipelined(cell, chunks=chunks):
        check_against_oracle(**problem)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_autocast_and_frozen_weights(cell):
    problem = random_problem("cuda", torch.float, 9, 11, 9, 40, cell=cell, num_layers=2, state=True)
    with torch.autocast("cuda", torch.bfloat16), pipelined(cell):
        check_against_oracle(**problem)
        problem["layer"].requires_grad_(False)
        check_against_oracle(**problem)


@rotating_cells(strategy=["solo", "cluster", "polled"], dtype=[torch.half, torch.float])
def test_replays_give_the_same_bits(strategy, dtype, cell):
    torch._C._set_deterministic_algorithms(False)  # its fills would part the dependent launches
    layer, x = stack_and_input(cell, dtype, steps=40)
    differences = torch.zeros((), dtype=torch.long, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with pipelined(cell, strategy, chunks=5):
        first = gradients(layer, x, retain_graph=True)
        with torch.cuda.graph(graph):
            for got, want in zip(gradients(layer, x), first, strict=True):
                differences += (got != want).sum()
    for _ in range(300):
        graph.replay()
    assert differences.item() == 0


def test_checkpoints_and_second_derivatives():
    layer, x = stack_and_input("lstm", torch.float)

    def results(layer, x):
        again = gradients(layer, x, lambda x: checkpoint(layer, x, use_reentrant=False))
        penalty = gradients(layer, x, create_graph=True)[0].square().sum()
        return *again, *torch.autograd.grad(penalty, list(layer.parameters()))

    want = results(copy.deepcopy(layer).double(), x.double())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), pipelined("lstm"):
        assert all(error < 1e-5 for error in map(relative_error, results(layer, x), want))


def test_a_checkpoint_may_be_repeated_outside_a_dispatch_mode():
    layer, x = stack_and_input("gru")

    def counted(x):
        with FlopCounterMode(display=False):
            return checkpoint(layer, x, use_reentrant=False)

    with pipelined("gru"):
        assert all(map(torch.equal, gradients(layer, x, counted), gradients(layer, x)))


def test_a_long_stack_is_pipelined_unasked():
    problem = random_problem("cuda", torch.half, 400, 8, 40, 320, num_layers=3)
    stock = torch.nn.LSTM(40, 320, 3, device="cuda", dtype=torch.half)
    with _plans.recorded() as plans:
        check_against_oracle(**problem)
    assert {"chunk=" in plan for plan in plans} == {True}
    with _plans.recorded() as plans:
        assert_like_stock(lambda: stock(problem["x"]), list(stock.parameters()))
    assert ["chunk=" in plan for plan in plans] == [True, True]


def test_what_a_pipeline_lacks_takes_a_layer_at_a_time():
    plain = {"cell": "gru", "num_layers": 2}
    options = [{"ragged": True}, {"resets": True}, {"reverse": True}, {"bidirectional": True}]
    with _plans.forced("gru", chunks=2), _plans.recorded() as plans:
        for own in options:
            check_against_oracle(**random_problem("cuda", torch.half, 6, 5, 9, 40, **plain, **own))
        make_layer("gru", 9, 40, 2, dropout=0.5, device="cuda")(torch.ones(6, 5, 9, device="cuda"))
    assert not any("chunk=" in plan for plan in plans)
