"""A recurrent layer shares a GPU: with other graphs, with communication, and with little memory."""

import pytest
import torch

from recurrent_reference import CELLS, check_against_oracle, make_layer, random_problem
from seqfuse import _plans
from support import run_python

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
def test_graphs_from_one_capture_stream_can_replay_at_once(dtype):
    def capture(cell):
        layer = make_layer(cell, 64, 128, device="cuda", dtype=dtype)
        x = torch.randn(200, 32, 64, device="cuda", dtype=dtype)

        def step():
            gradients = torch.autograd.grad(layer(x)[0].square().sum(), layer.parameters())
            return torch.cat([gradient.flatten() for gradient in gradients])

        alone, graph = step(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, torch.cuda.Stream(), step(), alone, step

    graphs = [capture(cell) for cell in CELLS]
    for _ in range(30):
        for graph, stream, *_ in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(replayed, alone) for _, _, replayed, alone, _ in graphs)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_backward_pass_can_follow_one_that_ran_out_of_memory(cell):
    layer = make_layer(cell, 1024, 128, device="cuda")
    x = torch.randn(100, 128, 1024, device="cuda", requires_grad=True)
    leaves, upstream = [x, *layer.parameters()], torch.randn(100, 128, 128, device="cuda")
    want = torch.autograd.grad(layer(x)[0], leaves, upstream)
    total, failures = torch.cuda.mem_get_info()[1], 0
    for spare in range(0, 200 << 20, 10 << 20):
        output = layer(x)[0]
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
        try:
            torch.autograd.grad(output, leaves, upstream)
            break
        except torch.OutOfMemoryError:
            failures += 1
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert all(map(torch.equal, torch.autograd.grad(output, leaves, upstream), want))
    assert failures > 0


def blocks_at_once(plan):
    values = dict(word.split("=") for word in plan.replace(":", "").split() if "=" in word)
    teams = int(values["groups"]) * int(values["directions"])
    return int(values["blocks"]) * -(-teams // int(values["launches"]))


@pytest.fixture(params=["carve-out", "process group"])
def reservation(request, tmp_path):
    if request.param == "carve-out":
        torch._C._set_sm_carveout_experimental(32)
        yield
        torch._C._set_sm_carveout_experimental(None)
    else:
        store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
        yield
        torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("reservation")
def test_plans_leave_room_for_communication():
    problem = random_problem("cuda", torch.half, 30, 32, 8, 1024, bidirectional=True)
    with _plans.forced("lstm", "polled"), _plans.recorded() as plans:
        check_against_oracle(**problem)
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    assert len(plans) == 2
    assert all(blocks_at_once(plan) <= multiprocessors - 32 for plan in plans), plans


@pytest.mark.parametrize("batch", [32, 600])
def test_a_green_context_stays_current(batch):
    result = run_python(
        "import ctypes, torch, seqfuse\n"
        "def current(context=ctypes.c_void_p()):\n"
        "    assert ctypes.CDLL('libcuda.so.1').cuCtxGetCurrent(ctypes.byref(context)) == 0\n"
        "    return context.value\n"
        f"x = torch.randn(30, {batch}, 8, device='cuda', dtype=torch.half)\n"
        "layers = [seqfuse.LSTM(8, size).cuda().half() for size in (64, 512, 1024)]\n"
        "want, primary = [layer(x)[0] for layer in layers], current()\n"
        "torch.cuda.synchronize()\n"
        "context = torch.cuda.GreenContext.create(num_sms=32, device_id=0)\n"
        "context.set_context()\n"
        "green = current()\n"
        "got = [layer(x)[0] for layer in layers]\n"
        "assert current() == green != primary\n"
        "torch.testing.assert_close(got, want, atol=2e-3, rtol=0)\n"
    )
    assert result.returncode == 0, result.stderr
