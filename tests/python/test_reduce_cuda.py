"""What only the GPU's reductions have: strategies, huge inputs, graphs and streams."""

import math

import pytest
import torch

import seqfuse
from reduce_reference import STRATEGIES, check_reduction, embedded, mixed_tensors, random_values
from seqfuse import _plans
from support import DTYPES, relative_error

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy(strategy, dtype):
    problems, tunings = STRATEGIES[strategy]
    powers = ["norm 3", "norm -inf"] if strategy == "strided" else []
    for shape, dim in problems:
        # Only elements, or a single run, can be read from any alignment.
        needs_words = strategy == "rows" and isinstance(dim, tuple)
        for offset in (0, 8 if needs_words else 3):
            x = embedded(random_values(shape, dtype, "cuda"), offset=offset)
            for values in tunings:
                with _plans.forced("reduce", strategy, **values), _plans.recorded() as plans:
                    for name in ["sum", "norm 2", "norm inf", *powers]:
                        check_reduction(name, x, dim, backward=False)
                assert all(f"-> {strategy}" in plan for plan in plans)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("scale", [0, 2.0**-100, 2.0**100])
def test_each_strategy_redoes_a_doubtful_partial(strategy, scale):
    for shape, dim in STRATEGIES[strategy][0]:
        x = random_values(shape, torch.bfloat16, "cuda") * scale
        with _plans.forced("reduce", strategy, pairs=1):
            check_reduction("norm 2", x, dim, backward=False)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((2**22, 3), 0),
        ((2**22, 3), 1),
        ((2**14, 1001), 0),
        ((2**14, 1001), 1),
        ((64, 999, 200), 1),
        ((2**15, 1001), 0),
        ((2**17, 301), 1),
        ((701, 1001, 33), 1),
        ((2, 2**22), 0),
    ],
)
def test_large_inputs(shape, dim):
    check_reduction("l2_loss", random_values(shape, torch.bfloat16, "cuda"), dim)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tail", [1, 3, 7])
def test_a_large_squared_error_ends_in_part_of_a_vector(tail, dtype):
    x = random_values((2**20 + tail,), dtype, "cuda").requires_grad_()
    target = random_values(x.shape, torch.float16, "cuda")
    target[-tail:] += 200  # so that these count
    difference = x.detach().double() - target
    loss = seqfuse.mse_loss(x, target, reduction="sum")
    assert relative_error(loss, difference.square().sum()) < 1e-6
    (gradient,) = torch.autograd.grad(loss, x)
    torch.testing.assert_close(gradient, (2 * difference).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((200_000, 129), 1),
        ((601, 50_001), 1),
        ((25, 1_100_001), 0),
        ((51, 1500, 433), 1),
        ((1_500_000, 19), 0),
        ((900, 700, 49), (0, 2)),
    ],
)
def test_inputs_beyond_the_cache(shape, dim, dtype):
    x = random_values(shape, dtype, "cuda")
    check_reduction("norm 2", x, dim, backward=False)
    check_reduction(
        "norm 2", embedded(x, gaps=[0] * (len(shape) - 1) + [shape[-1]]), dim, backward=False
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_accuracy_at_a_billion_elements(dtype):
    x = torch.rand(2**30, dtype=dtype, device="cuda")
    parts = x.split(2**26)
    total = sum(part.double().sum() for part in parts)
    squares = sum(part.double().square_().sum() for part in parts)
    assert relative_error(seqfuse.sum(x), total) < 1e-6
    assert relative_error(seqfuse.l2_loss(x), squares / 2) < 1e-6
    assert relative_error(seqfuse.l2_loss(parts), squares / 2) < 1e-6
    assert relative_error(seqfuse.sum(x.view(-1, 4), 0).double().sum(), total) < 1e-6
    del x, parts
    torch.cuda.empty_cache()


def test_more_than_two_to_the_31_elements():
    rows = 2**25 + 3
    x = torch.zeros(rows, 64, dtype=torch.float16, device="cuda")
    x[0, 0], x[-1, -1] = 3, 4
    assert seqfuse.vector_norm(x).item() == 5
    assert seqfuse.mse_loss(x, x[0, 1], reduction="sum").item() == 25
    for strategy in ("rows", "strided"):
        with _plans.forced("reduce", strategy):
            for dim in (0, 1):
                sums = seqfuse.sum(x, dim)
                assert [sums[0].item(), sums[-1].item(), sums.sum().item()] == [3, 4, 7]
    x.requires_grad_()
    odd = x.view(-1)[x.numel() % 7 :].view(-1, 7)  # no vectors
    assert torch.autograd.grad(seqfuse.l2_loss(odd, 0).sum(), odd)[0][-1, -1].item() == 4
    for dim in (None, 1):
        x.grad = None
        seqfuse.l2_loss(x, dim).sum().backward()
        assert [x.grad[-1, -1].item(), seqfuse.sum(x.grad).item()] == [4, 7]
    assert seqfuse.clip_grad_norm_(x, 2.5).item() == 5
    assert x.grad[-1, -1].item() == 2
    del x, odd, sums
    torch.cuda.empty_cache()


def training_step():
    """Gives its inputs, and a step through every kernel that returns what it computed."""
    x = random_values((3000, 203), torch.bfloat16, "cuda").requires_grad_()
    many = [t.clone().requires_grad_() for t in mixed_tensors(80, "cuda", DTYPES[:3])]

    def step():
        parts = [seqfuse.l2_loss(x), seqfuse.mse_loss(x, x[0]), seqfuse.l2_loss(many)]
        parts += [seqfuse.mean(seqfuse.vector_norm(x, math.inf, dim)) for dim in (0, 1)]
        loss = sum(parts)
        for leaf in (x, *many):
            leaf.grad = None
        loss.backward()
        norm = seqfuse.clip_grad_norm_([x, *many], 100)
        return [loss.detach(), norm, x.grad, many[-1].grad]

    return x, step


def test_a_step_is_captured_in_a_graph():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x, step = training_step()
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        for _ in range(3):
            x.detach().normal_()
            graph.replay()
            assert all(map(torch.equal, captured, step()))


def test_streams_run_at_once_and_give_the_same_bits():
    streams, steps, results = [torch.cuda.Stream() for _ in range(4)], [], []
    for stream in streams:
        torch.manual_seed(0)
        with torch.cuda.stream(stream):
            steps.append(training_step()[1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for stream, step in 5 * list(zip(streams, steps, strict=True)):
            with torch.cuda.stream(stream):
                results.append(step())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, result, results[0])) for result in results)
