"""What the tests of every family share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def reseed():
    """`torch.manual_seed(0)`, which spends milliseconds on the devices that are not there."""
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(0)


def relative_error(got, want):
    """‖got − want‖ / ‖want‖ in float64: ‖got‖ if `want` is zero, and NaN if either holds one."""
    assert got.shape == want.shape
    got, want = got.detach().double(), want.detach().to(got.device, torch.float64)
    return ((got - want).norm() / (want.norm().item() or 1.0)).item()


def scattered(tensor):
    """The same values with their axes in reverse order, gaps between them and no alignment."""
    storage = tensor.new_zeros(*tensor.shape[::-1], 2)[..., 1]
    return storage.permute(*reversed(range(tensor.dim()))).copy_(tensor)


def misaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def public_vectors(*ops):
    """Parameters for the published test vectors of `ops`, or one that skips."""
    folder = os.environ.get("SEQFUSE_TEST_DATA")
    if not folder:
        return [pytest.param(None, marks=pytest.mark.skip(reason="SEQFUSE_TEST_DATA is not set"))]
    entries = json.loads((Path(folder) / "public_vectors.json").read_text(encoding="utf-8"))
    return [pytest.param(entry, id=entry["name"]) for entry in entries if entry["op"] in ops]


def vector_tensor(values, dtype=torch.float64, device="cpu"):
    """A public vector's nested list as a tensor. Its non-finite numbers are strings."""

    def parse(value):
        return [parse(item) for item in value] if isinstance(value, list) else float(value)

    return torch.tensor(parse(values), dtype=dtype, device=device)


def run_python(code, **environment):
    """Runs `code` in a new interpreter, as a test of a device-side assert must."""
    return subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def run_two_processes(script, *arguments):
    """Under torchrun, on loopback. Returns what they printed."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.check_output(
        [*torchrun, *loopback, script, *arguments],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        text=True,
        timeout=300,
    )


def leave_process_group():
    """Ends the process at once. A device mesh keeps gloo's threads alive, and one that frees a
    tensor while Python finalises aborts the process."""
    torch.distributed.barrier()
    os._exit(0)
