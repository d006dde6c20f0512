"""What seqfuse.scan notices about a cell: changes, effects, and what it cannot fuse."""

import random
import time

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cells
import seqfuse
from scan_reference import Cell, assert_equals_loop, loop
from seqfuse import _plans

pytestmark = pytest.mark.filterwarnings("error:seqfuse.scan")

X, H0 = torch.randn(6, 4, 8, dtype=torch.float64), torch.rand(4, 8, dtype=torch.float64)
SETTINGS = {"rate": 0.5}


def test_every_change_takes_effect():
    cell = Cell(lambda c, x, h: c.activation(x + c.rate * SETTINGS["rate"] * c.layer(h)))
    cell.rate, cell.activation, cell.layer = 1, torch.tanh, nn.Linear(8, 8).double()
    changes = [
        lambda: None,
        lambda: setattr(cell, "rate", 0.25),
        lambda: setattr(cell, "rate", torch.rand(4, 1, dtype=torch.float64)),
        lambda: setattr(cell, "activation", F.softsign),
        lambda: setattr(cell.layer, "bias", None),
        lambda: cell.layer.weight.data.mul_(2),
        lambda: cell.layer.register_forward_hook(lambda _, __, result: -result),
        lambda: SETTINGS.update(rate=-SETTINGS["rate"]),
    ]
    for change in changes:
        change()
        torch.testing.assert_close(seqfuse.scan(cell, X, H0)[0], loop(cell, X, H0)[0])


def test_eval_turns_zoneout_off():
    cell, state = cells.PeepholeZoneoutLSTM(8, 8, 0.5).double(), (H0, H0)
    output = seqfuse.scan(cell, X, state)[0]
    assert 0.3 < (output[1:] == output[:-1]).double().mean() < 0.7
    torch.testing.assert_close(seqfuse.scan(cell.eval(), X, state)[0], loop(cell, X, state)[0])


def test_one_tensor_in_two_places_and_then_two():
    a, b = torch.rand(2, 8, dtype=torch.float64)

    def run(first, second):
        def cell(x, h):
            return x * first + h * second

        torch.testing.assert_close(seqfuse.scan(cell, X, H0)[0], loop(cell, X, H0)[0])

    run(a, a)
    run(a, b)
    run(H0, a)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x

    @staticmethod
    def backward(_, grad):
        return -grad


class Spike(Reversal):
    @staticmethod
    def forward(_, x):
        return (x > 0).to(x.dtype)


class QuietSpike(Reversal):
    @staticmethod
    @torch.no_grad()
    def forward(_, x):
        return (x > 0).to(x.dtype)


def clipped_in_secret(h):
    h = 2 * h
    with torch.no_grad():
        h.clamp_(-0.5, 0.5)
    return h


def through_a_view(h):
    h = h + 1
    h[:, :4].mul_(0.5)
    return h


UNFUSABLE = {
    "sort": lambda h: h.sort(1).values,
    "mean": lambda h: h - h.mean(0),
    "roll": lambda h: h.roll(1, 0),
    "mixes different units": lambda h: h + h.flip(1),
    "aten.t.": lambda h: h @ h.t() @ h,
    "local_scalar|item": lambda h: h * h.sum().item(),
    "__bool__|local_scalar": lambda h: h if X[0, 0, 0] > 0 else -h,
    "custom autograd": Spike.apply,
    "custom autograd|out of the tracer": Reversal.apply,
    "custom autograd function": QuietSpike.apply,
    "from autograd": clipped_in_secret,
    "through a view": through_a_view,
}


@pytest.mark.parametrize("reason", UNFUSABLE)
def test_other_cells_run_as_the_loop_with_one_warning(reason):
    cell = Cell(lambda _, x, h: torch.tanh(x + UNFUSABLE[reason](h)))
    for _ in range(2):  # the second time from what was remembered
        with pytest.warns(UserWarning, match=reason) as caught:
            assert_equals_loop(
                cell, X, [H0], fused=False, lengths=[6, 0, 3, 6] if reason == "sort" else None
            )
        assert len(caught) == 1


def test_effects_happen_once_a_step():
    log, count, norm = [], 0, nn.BatchNorm1d(8).double()
    module = Cell(lambda c, x, h: setattr(c, "calls", c.calls + 1) or x + h, calls=0)
    total = torch.zeros(8, dtype=torch.float64)

    def counts(x, h):
        nonlocal count
        count += 1
        return h + count * x

    def accumulates(x, h):
        total.add_(1)
        return h + x

    for cell in [
        lambda x, h: log.append(h) or x + h,
        counts,
        module,
        accumulates,
        lambda x, h: norm(x) + h,
    ]:
        with pytest.warns(UserWarning, match="outside"):
            seqfuse.scan(cell, X, H0)
    assert len(log) == count == module.calls == total[0] == norm.num_batches_tracked == len(X)
    torch.testing.assert_close(log[-1], H0 + X[:-1].sum(0))


@pytest.mark.parametrize("source", ["iterator", "random", "numpy", "generator", "class"])
def test_a_cell_that_takes_numbers_from_outside_gets_the_loops(source):
    def make():
        random.seed(0)
        numpy.random.seed(0)
        masks, generator = iter(X.unbind()), numpy.random.default_rng(0)

        class Counter:
            calls = 0

            def __call__(self, x, h):
                Counter.calls += 1
                return h + x * Counter.calls

        return {
            "iterator": lambda _, h: h + next(masks),
            "random": lambda x, h: h + x if random.random() < 0.8 else h - x,
            "numpy": lambda x, h: h + x if numpy.random.rand() < 0.7 else h - x,
            "generator": lambda x, h: h + x if generator.random() < 0.7 else h - x,
            "class": Counter(),
        }[source]

    with pytest.warns(UserWarning, match="outside"):
        output, _ = seqfuse.scan(make(), X, H0)
    assert output.equal(loop(make(), X, H0)[0])


def test_a_method_is_blamed_only_for_what_it_names():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.batches, self._log = nn.GRUCell(8, 8).double(), iter(X), []

        @property
        def log(self):
            return self._log

        def quiet(self, x, h):
            return self.gru(x, h)

        def noisy(self, x, h):
            self.log.append(h)
            return self.quiet(x, h)

    model = Model()
    torch.testing.assert_close(seqfuse.scan(model.quiet, X, H0)[0], loop(model.gru, X, H0)[0])
    with pytest.warns(UserWarning, match="changes a Python object"):
        seqfuse.scan(model.noisy, X, H0)
    assert len(model.log) == len(X)


def test_a_cell_that_differs_from_call_to_call_is_not_fused():
    with pytest.warns(UserWarning, match="the same at every call"):
        output, _ = seqfuse.scan(lambda _, h: h * 0 + time.perf_counter_ns(), X, H0)
    assert (output.diff(dim=0) > 0).all()


def test_the_plan_tells_what_was_fused():
    with _plans.recorded() as plans:
        seqfuse.scan(cells.SplitNormLSTM(8, 8).double(), X, (H0, H0))
    assert "products 32x8;" in plans[0]
    assert "at once: mm, native_layer_norm" in plans[0]


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"cell": None}, TypeError, "cell must be"),
        ({"inputs": [1, 2]}, TypeError, "inputs must be a tensor"),
        ({"state": None}, TypeError, "state must be a tensor"),
        ({"inputs": (X, X[1:])}, ValueError, "share their steps"),
        ({"state": H0[1:]}, ValueError, "each of the 4 sequences"),
        ({"lengths": [1, 2]}, ValueError, "4 integers"),
        ({"lengths": [1.0] * 4}, ValueError, "4 integers"),
        ({"lengths": [1, 2, 3, 7]}, ValueError, r"in \[0, 6\]"),
        ({"resets": torch.zeros(6, 4)}, ValueError, "resets must be bool"),
        ({"cell": lambda x, h: (h, h)}, ValueError, "turned a state"),
        ({"cell": lambda x, h: None}, TypeError, "the cell's result"),
        ({"cell": lambda x, h: h @ x}, RuntimeError, "cannot be multiplied"),
    ],
)
def test_bad_input_gets_a_clear_error(change, error, text):
    with pytest.raises(error, match=text):
        seqfuse.scan(**{"cell": torch.add, "inputs": X, "state": H0} | change)
