"""seqfuse.scan's generated kernels. NVRTC needs no GPU, so compiling them is tested without one."""

import contextlib
import os

import pytest
import torch
from torch import nn

import seqfuse
from scan_reference import Cell, RandomCell, assert_equals_loop, results_of
from seqfuse import _plans
from seqfuse._scan import cuda, nvrtc
from seqfuse._scan.cuda_source import CellSource
from seqfuse._scan.lanes import lower
from seqfuse._scan.programs import Passes
from seqfuse._scan.tracing import trace
from test_scan import D, example, problem

pytestmark = [
    pytest.mark.filterwarnings("error:seqfuse.scan"),
    pytest.mark.skipif(not torch.version.cuda, reason="needs the NVRTC of a torch for CUDA"),
]
GPU = torch.device("cuda")


def programs_of(cell, hidden, dtype):
    x, states = problem(torch.device("cpu"), [hidden] * cell.states, dtype)

    def step(frames, states):
        return list(cell(frames[0], states)) if states[1:] else [cell(frames[0], states[0])]

    traced, _ = trace(cell.to(dtype), step, None, [x], states)
    step = lower(traced.states, traced.results, None, None)
    passes = Passes(step, [True] * len(step.inputs), None)
    return passes.forward, passes.backward


@pytest.mark.parametrize(
    ("name", "hidden", "dtype", "architecture"),
    [("LayerNormLSTM", 512, torch.bfloat16, 90), ("DreamerGRU", 100, torch.float32, 80)],
)
def test_kernels_compile_without_a_toolkit(name, hidden, dtype, architecture):
    for program in programs_of(example(name, hidden), hidden, dtype):
        layout = next(cuda.layouts(program, architecture, is_exact=True))
        _, binary = cuda.build(program, layout, architecture, shared_bytes=227 << 10)
        assert binary.cubin.startswith(b"\x7fELF")
        assert binary.spilled_bytes <= 16


def source_of(cell):
    program = programs_of(cell, 20, torch.half)[0]
    return CellSource(program, next(cuda.layouts(program, 90, is_exact=True))).text


def test_a_users_names_never_become_code():
    name = '*/ asm("trap;"); /*'
    named, plain = (
        Cell(
            lambda c, x, h: (x @ c.w + getattr(c, c.name)(h)).tanh(),
            states=1,
            name=text,
            w=(D, 20),
            **{text: nn.Linear(20, 20)},
        )
        for text in (name, "layer")
    )
    assert source_of(named) == source_of(plain)


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch):
    source, compilations, compile_ = source_of(example("RNNCell")), [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *a: compilations.append(a) or compile_(*a))
    monkeypatch.setenv("SEQFUSE_CACHE_DIR", str(tmp_path))
    want = nvrtc.compiled(source, 90)
    assert nvrtc.compiled(source, 90) == want
    assert len(compilations) == 1
    (file,) = tmp_path.iterdir()
    os.truncate(file, file.stat().st_size - 1)
    assert nvrtc.compiled(source, 90).name == nvrtc.compiled(source, 90).name == want.name
    assert len(compilations) == 2
    monkeypatch.setenv("SEQFUSE_CACHE_DIR", str(file / "below a file"))
    assert nvrtc.compiled(source, 90).name == want.name


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "hidden", "batch", "dtype", "strategy"),
    [
        ("LayerNormLSTM", 256, 32, torch.bfloat16, ""),
        ("SplitNormLSTM", 500, 150, torch.float16, ""),
        ("DreamerGRU", 300, 9, torch.float32, ""),
        ("LSTMCell", 1024, 19, torch.float16, "polled"),
        ("SLiGRU", 77, 3, torch.float32, "polled"),
        ("LayerNormLSTM", 530, 45, torch.float32, "polled"),
    ],
)
def test_wide_cells_and_large_batches(name, hidden, batch, dtype, strategy):
    cell = example(name, hidden, batch)
    x, states = problem(GPU, [hidden] * cell.states, dtype, (6, batch, D))
    with _plans.forced("scan", strategy):
        assert strategy in assert_equals_loop(cell.to(x), x, states)
        first, second = (results_of(seqfuse.scan, cell, x, states) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(100, 104))
def test_random_cells_in_polled_teams(seed):
    cell = RandomCell(seed, D, 50, 13, kinks=False)
    x, states = problem(GPU, [50] * cell.states, [torch.half, torch.float][seed % 2], (5, 13, D))
    with _plans.forced("scan", "polled"):
        assert "polled" in assert_equals_loop(cell.to(x), x, states)


@pytest.mark.cuda
def test_tf32_follows_matmuls_switch():
    x, states = problem(GPU, [20, 20])
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_float32_matmul_precision, "highest")
        torch.set_float32_matmul_precision("high")
        assert_equals_loop(example("LSTMCell").to(x), x, states, tolerance=2e-3)


@pytest.mark.cuda
def test_new_sizes_and_masks_compile_nothing(monkeypatch):
    sources, compiled = set(), cuda._compiled
    monkeypatch.setattr(cuda, "_compiled", lambda text, *a: sources.add(text) or compiled(text, *a))
    for steps, batch in [(3, 6), (9, 1), (4, 24), (1, 200)]:
        x, states = problem(GPU, [24], shape=(steps, batch, D))
        assert_equals_loop(example("LiGRU", 24, batch).to(x), x, states)
    assert len(sources) == 2


@pytest.mark.cuda
@pytest.mark.parametrize("where", ["cuda", "cpu"])
def test_a_cuda_graph_replays_with_new_inputs_and_lengths(where):
    x, states = problem(GPU, [20, 20])
    cell, lengths = example("LayerNormLSTM").to(x), torch.randint(8, (5,), device=where)

    def run():
        output, _ = seqfuse.scan(cell, x, tuple(states), lengths=lengths)
        return output.detach(), *torch.autograd.grad(output.sum(), cell.recurrent.weight)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    x.normal_()
    if lengths.is_cuda:  # those on the host are frozen
        lengths.random_(8)
    graph.replay()
    torch.testing.assert_close(captured, run())


@pytest.mark.cuda
def test_what_the_kernels_cannot_hold_runs_as_the_loop():
    for hidden, dtype, reason in [(20, torch.double, "float64"), (3000, torch.half, "on chip")]:
        x, states = problem(GPU, [hidden], dtype)
        with pytest.warns(UserWarning, match=reason):
            assert_equals_loop(example("RNNCell", hidden).to(x), x, states, fused=False)
