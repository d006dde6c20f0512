"""The switch, the variables and the report, and `enable` beside the rest of PyTorch."""

import copy
import io
import os
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.jit import _script, _trace  # torch 2.16 has dropped their public names
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import seqfuse
from enable_support import assert_like_stock, counts, enabled, places
from support import run_python, run_two_processes

FOLDER = Path(__file__).resolve().parent
OURS = {"seqfuse"}


class OwnCell(nn.GRUCell):
    pass


class Model(nn.Module):
    OPERATORS = ("conv1d", "gru", "gru_cell", "lstm", "max_pool1d")

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(4, 4, 3, groups=4), nn.MaxPool1d(2))
        self.lstm = nn.LSTM(4, 6, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(12, 5, batch_first=True)
        self.cell = OwnCell(5, 3)

    def forward(self, x):
        frames = self.gru(self.lstm(self.front(x).transpose(1, 2))[0])[0]
        return self.cell(frames[:, -1])


ALL_OURS = {(op, "seqfuse"): 1 for op in Model.OPERATORS}


@pytest.fixture
def model(device):
    return Model().to(device)


@pytest.fixture
def x(device):
    return torch.randn(2, 4, 10, device=device)


def test_both_switches_may_be_repeated_and_are_silent():
    gru, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    tables = torch._C._dispatch_dump_table("aten::gru.input")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with enabled() as calls:
            seqfuse.enable()
            gru(x)
            seqfuse.disable()
            gru(x)
    assert calls == {("gru", "seqfuse"): 1}
    assert torch._C._dispatch_dump_table("aten::gru.input") == tables


def test_the_report_gives_the_reason_for_stock():
    class Logged(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args, kwargs):
            with torch._C._DisableTorchDispatch():
                return function(*args, **kwargs)

    x = torch.randn(2, 4, 9)
    with enabled() as calls:
        F.conv1d(x, torch.randn(4, 1, 3), groups=4)
        for _ in range(3):
            F.conv1d(x, torch.randn(4, 4, 3))
        F.max_pool1d(x.to("meta"), 2)
        F.max_pool1d(x[:0], 2)
        F.max_pool2d(x.long(), 2)
        F.max_pool2d(x.as_subclass(Logged), 2)
    assert calls == {
        ("conv1d", "seqfuse"): 1,
        ("conv1d", "stock: not depthwise"): 3,
        ("max_pool1d", "stock: the device is neither the CPU nor a CUDA GPU"): 1,
        ("max_pool1d", "stock: the input is empty"): 1,
        ("max_pool2d", "stock: the dtypes are not taken"): 1,
        ("max_pool2d", "stock: a tensor is not a plain dense one"): 1,
    }


@pytest.mark.parametrize(
    ("module", "slower", "faster"),
    [
        (nn.RNN(1, 2), (3, 1000, 1), (3, 10, 1)),
        (nn.MaxPool2d(2), (1, 3, 8, 8), (2, 16, 48, 100)),
        (nn.MaxPool1d(1000), (1, 2, 1000), (8, 64, 1000)),
    ],
)
def test_what_would_be_slower_goes_to_stock(module, slower, faster):
    for shape, place in [(slower, "stock: as fast at this size"), (faster, "seqfuse")]:
        with enabled(forced=False) as calls:
            module(torch.randn(shape))
        assert places(calls) == {place}


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("batch", "place"), [(1024, "seqfuse"), (4096, "stock: as fast at this size")]
)
def test_a_large_step_on_a_gpu_goes_to_stock(batch, place):
    with enabled(forced=False) as calls:
        nn.GRUCell(8, 128).cuda()(torch.randn(batch, 8, device="cuda"))
    assert places(calls) == {place}


def test_it_reaches_subclasses_and_leaves_no_trace_in_a_pickle(model, x):
    assert assert_like_stock(lambda: model(x), [*model.parameters()]) == ALL_OURS
    assert b"seqfuse" not in pickle.dumps(model)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize("method", ["script", "trace"])
def test_torchscript_runs_on_our_kernels_and_holds_none(model, x, method):
    def compiled():
        return _script.script(model) if method == "script" else _trace.trace(model, x)

    def operators(module):
        return [node.kind() for node in module.inlined_graph.nodes()]

    stock = compiled()
    with enabled():
        ours = compiled()
    assert operators(ours) == operators(stock)
    calls = assert_like_stock(lambda: ours(x), [*model.parameters()])
    # A trace holds what a convolution and a cell are made of.
    assert calls.keys() ^ ALL_OURS.keys() == (
        set() if method == "script" else {("conv1d", "seqfuse"), ("gru_cell", "seqfuse")}
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decomposes", [False, True])
def test_an_exported_program_is_the_same(model, x, decomposes):
    def exported():
        program = torch.export.export(copy.deepcopy(model), (x,))
        return program.run_decompositions() if decomposes else program

    stock = exported()
    with enabled():
        ours = exported()
    assert ours.graph_module.code == stock.graph_module.code


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_onnx_file_is_the_same(dynamo):
    model, x = Model().eval(), torch.randn(2, 4, 10)
    model.cell = model.cell if dynamo else nn.Identity()  # the older exporter has no GRUCell

    def exported():
        if dynamo:
            return torch.onnx.export(model, (x,), verbose=False).model_proto.SerializeToString()
        file = io.BytesIO()
        torch.onnx.export(model, (x,), file, dynamo=False)
        return file.getvalue()

    files = []
    for switch in (seqfuse.disable, seqfuse.enable):
        with enabled():
            switch()
            files.append(exported())
    assert files[0] == files[1]


def test_compiled_regions_stay_stock(model, x):
    torch.compiler.reset()
    model.front = torch.compile(model.front, backend="aot_eager", fullgraph=True)
    compiled = torch.compile(model, backend="aot_eager")  # PyTorch does not compile its layers
    with enabled():
        compiled(x)
    calls = assert_like_stock(lambda: compiled(x), [*model.parameters()])
    assert {"lstm", "gru"} <= {op for op, _ in calls} <= {"lstm", "gru", "gru_cell"}
    assert places(calls) == OURS


@pytest.mark.parametrize("transform", ["grad", "vmap", "forward mode", "flop counter"])
def test_transforms_and_modes_see_stock(transform):
    cell, x = nn.GRUCell(3, 4), torch.randn(2, 5, 3)

    def run():
        if transform == "grad":
            return torch.func.grad(lambda x: cell(x).sum())(x[0])
        if transform == "vmap":
            return torch.func.vmap(lambda x: F.max_pool1d(x, 2))(x)
        if transform == "forward mode":
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(cell(forward_ad.make_dual(x[0], x[1])))
        with FlopCounterMode(display=False) as counter:
            return cell(x[0]), torch.tensor(counter.get_total_flops())

    run()
    assert not places(assert_like_stock(run)) & OURS


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(model, x, reentrant):
    def run():
        leaf = x.clone().requires_grad_()
        checkpoint(model, leaf, use_reentrant=reentrant).sum().backward()
        return leaf.grad

    assert places(assert_like_stock(run)) == OURS


def test_threads_may_run_while_it_is_switched(model, x):
    want = model(x)
    with enabled() as calls, ThreadPoolExecutor(3) as pool:
        results = [pool.submit(model, x) for _ in range(150)]
        for result in results[:100]:
            result.result()
            seqfuse.disable()
            seqfuse.enable()
    assert places(calls) == OURS
    for result in results:
        torch.testing.assert_close(result.result(), want, rtol=0, atol=2e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("narrow", [None, torch.bfloat16])
def test_a_cuda_graph_captures_a_training_step(narrow):
    model, x = Model().cuda(), torch.randn(2, 4, 10, device="cuda")

    def step():
        with torch.autocast("cuda", narrow, enabled=narrow is not None, cache_enabled=False):
            return torch.autograd.grad(model(x).float().sum(), [*model.parameters()])

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with enabled() as calls, torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            got = step()
        x.normal_()
        graph.replay()
        torch.testing.assert_close(got, step(), rtol=0, atol=0)
    assert places(calls) == OURS


@pytest.mark.slow
def test_pytorch_s_own_samples(device):
    run = run_python(
        f"import torch_samples; torch_samples.main('{device}')", PYTHONPATH=path_with(FOLDER)
    )
    assert run.returncode == 0, run.stderr
    reached = {op for op, place in counts(run.stdout) if place in OURS}
    cells = {
        f"{cell}{form}"
        for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        for form in ("", "_cell")
    }
    assert reached >= cells | {"ctc_loss", "max_pool1d", "max_pool2d"}


def path_with(*folders):
    return os.pathsep.join([*map(str, folders), os.environ.get("PYTHONPATH", "")])


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Gives child processes the entry point that pip would install."""
    record = tmp_path / "entry-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: entry\n")
    (record / "entry_points.txt").write_text(
        "[torch.backends]\nseqfuse = _seqfuse_autoload:autoload\n"
    )
    monkeypatch.setenv("PYTHONPATH", path_with(tmp_path))
    return tmp_path


PROGRAM = """
import torch

def collate(rows):
    return torch.nn.GRU(1, 3)(torch.tensor([[rows]]))[1].grad_fn.name()

if __name__ == "__main__":
    torch.nn.LSTM(3, 64)(torch.randn(50, 20, 3))[0].sum().backward()
    for start in ("fork", "spawn"):
        workers = {"num_workers": 1, "multiprocessing_context": start, "collate_fn": collate}
        print(*torch.utils.data.DataLoader([0.5], **workers))
"""


def test_the_variable_reaches_a_program_and_its_workers(installed):
    (installed / "program.py").write_text(PROGRAM)
    variables = os.environ | {"SEQFUSE_ENABLE": "1", "SEQFUSE_REPORT": "1"}
    command = [sys.executable, installed / "program.py"]
    run = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert ["seqfuse" in line for line in run.stdout.splitlines()] == [True, True]
    assert counts(run.stderr) == {("lstm", "seqfuse"): 1, ("gru", "seqfuse"): 1}


def test_the_variable_works_if_seqfuse_is_imported_first(installed):
    code = "import seqfuse, torch; torch.nn.GRU(2, 3)(torch.ones(1, 2)); print(seqfuse.report())"
    run = run_python(code, SEQFUSE_ENABLE="True")
    assert (counts(run.stdout), run.stderr) == ({("gru", "seqfuse"): 1}, "")


def test_the_report_says_when_nothing_was_reached(installed):
    run = run_python("import torch", SEQFUSE_ENABLE="1", SEQFUSE_REPORT="1")
    assert "No operator that seqfuse takes over was called" in run.stderr


@pytest.mark.parametrize("value", ["0", "1"])
def test_a_broken_seqfuse_does_not_break_torch(installed, value):
    (installed / "seqfuse.py").write_text("raise ImportError('built for another torch')")
    run = run_python("import torch", SEQFUSE_ENABLE=value)
    assert run.returncode == 0
    assert ("built for another torch" in run.stderr) == (value == "1")


DISTRIBUTED = """
import torch
from support import leave_process_group

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
lstm, batches = torch.nn.LSTM(3, 4), torch.randn(2, 5, 2, 3)
want = torch.autograd.grad(sum(lstm(x)[0].sum() for x in batches) / 2, [*lstm.parameters()])
model = torch.nn.parallel.DistributedDataParallel(lstm)
output = model(batches[torch.distributed.get_rank()])[0]
output.sum().backward()
torch.testing.assert_close([weight.grad for weight in lstm.parameters()], [*want])
print(output.grad_fn.name(), flush=True)
leave_process_group()
"""


def test_ddp_under_torchrun(installed, monkeypatch):
    (installed / "program.py").write_text(DISTRIBUTED)
    monkeypatch.setenv("PYTHONPATH", path_with(FOLDER))
    monkeypatch.setenv("SEQFUSE_ENABLE", "1")
    assert run_two_processes(installed / "program.py").count("seqfuse") == 2
