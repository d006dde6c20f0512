"""The recurrent layers' GPU kernels never hang, race or misread."""

import pytest
import torch

from recurrent_reference import every_cell, make_layer, rotating_cells
from recurrent_strategies import STRATEGIES, STRATEGIES_OF_EQUAL_LENGTHS, strategy_forced
from support import run_python

pytestmark = pytest.mark.cuda


class Training:
    """A forward and backward pass on fixed buffers."""

    def __init__(self, cell, hidden, steps=6, batch=40, dtype=torch.half):
        self.layer = make_layer(cell, 8, hidden, bidirectional=True, device="cuda", dtype=dtype)
        self.x = torch.randn(steps, batch, 8, device="cuda", dtype=dtype, requires_grad=True)
        self.upstream = torch.randn(steps, batch, 2 * hidden, device="cuda", dtype=dtype)
        self.lengths = torch.randint(0, steps + 1, (batch,), device="cuda")

    def run(self):
        output = self.layer(self.x, lengths=self.lengths)[0]
        gradients = torch.autograd.grad(output, [self.x, *self.layer.parameters()], self.upstream)
        return output.detach(), *gradients

    def flat(self):
        return torch.cat([result.flatten() for result in self.run()])


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


@pytest.mark.parametrize(
    ("cell", "strategy", "choices"),
    [
        ("gru", "solo", {}),
        ("lstm", "cluster", {"tiles": 2}),
        ("rnn_relu", "cluster", {"members": 2}),
        ("gru", "polled", {"tiles": 3}),
        ("lstm", "polled", {"members": 3}),
        ("lstm", "throughput", {"tiles": 1}),
        ("gru", "throughput", {"tiles": 2}),
        ("rnn_tanh", "fused", {}),
        ("lstm", "stepwise", {}),
    ],
)
def test_ten_thousand_repeats_give_the_same_bits(cell, strategy, choices):
    is_thin = "members" in choices  # which the backward pass does only in a float32 cluster
    only = "forward" if is_thin and strategy != "cluster" else None
    training = Training(cell, 120, dtype=torch.float if is_thin else torch.half)
    training.lengths = None if strategy == "stepwise" else training.lengths.cpu()
    differences = torch.zeros((), dtype=torch.long, device="cuda")
    torch._C._set_deterministic_algorithms(False)  # poisoning would only slow this down
    with strategy_forced(strategy, only, cell=cell, **choices):
        first = training.flat()
        graph, _ = captured(lambda: differences.add_((training.flat() != first).sum()))
    for _ in range(10_000):
        graph.replay()
    assert differences.item() == 0


@rotating_cells(strategy=STRATEGIES)
def test_a_graph_follows_new_lengths(strategy, cell):
    training = Training(cell, 72)
    with strategy_forced(strategy, cell=cell, tiles=2):
        training.flat()
        graph, replayed = captured(training.flat)
        for longest in 6, 0, 3:
            training.lengths.random_(longest + 1)
            graph.replay()
            assert torch.equal(replayed, training.flat())


@pytest.mark.parametrize(
    ("cell", "strategy", "hidden"), [("gru", "cluster", 500), ("lstm", "polled", 1024)]
)
def test_beside_other_work_that_fills_the_device(cell, strategy, hidden):
    trainings = [Training(cell, hidden, steps=40, batch=16) for _ in range(3)]
    streams = [torch.cuda.Stream() for _ in trainings]
    busy = torch.randn(4096, 4096, device="cuda", dtype=torch.half)
    with strategy_forced(strategy, cell=cell):
        alone = [training.flat() for training in trainings]
        torch.cuda.synchronize()
        together = []
        for _ in range(5):
            for training, stream in zip(trainings, streams, strict=True):
                busy @ busy
                with torch.cuda.stream(stream):
                    together.append(training.flat())
    torch.cuda.synchronize()
    assert all(map(torch.equal, together, alone * 5))


@every_cell
@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
@pytest.mark.parametrize("strategy", STRATEGIES_OF_EQUAL_LENGTHS)
def test_nan_with_every_bit_set_stays_in_its_sequence(strategy, dtype, cell):
    training = Training(cell, 50, dtype=dtype)
    training.lengths = None
    with strategy_forced(strategy, cell=cell):
        clean = training.run()[:2]
        training.x.detach()[2, 3].view(torch.int16).fill_(-1)
        training.upstream[4, 5] = torch.inf
        spoiled = training.run()[:2]
    assert spoiled[0][2, 3].isnan().all()
    others = [n for n in range(training.x.shape[1]) if n not in {3, 5}]
    for got, want in zip(spoiled, clean, strict=True):
        assert torch.equal(got[:, others], want[:, others])


def test_a_length_out_of_range_on_the_device_is_reported():
    result = run_python(
        "import torch, seqfuse\n"
        "layer, x = seqfuse.LSTM(4, 8).cuda(), torch.ones(5, 3, 4).cuda()\n"
        "layer(x, lengths=torch.tensor([5, 6, 1]).cuda())\n"
        "torch.cuda.synchronize()"
    )
    assert result.returncode != 0
    assert "lengths[1] is 6, but needs to be in [0, 5]" in result.stdout + result.stderr


@every_cell
@pytest.mark.parametrize("strategy", STRATEGIES_OF_EQUAL_LENGTHS)
def test_only_the_last_backward_pass_overwrites_the_saved_gates(strategy, cell):
    training = Training(cell, 50)
    training.lengths = None if strategy == "direct" else training.lengths
    leaves = [training.x, *training.layer.parameters()]
    with strategy_forced(strategy, cell=cell, tiles=2):
        output = training.layer(training.x, lengths=training.lengths)[0]
        first, *later = (
            torch.autograd.grad(output, leaves, training.upstream, retain_graph=retain)
            for retain in (True, True, False)
        )
    assert all(all(map(torch.equal, first, gradients)) for gradients in later)
