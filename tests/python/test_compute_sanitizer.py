"""The CUDA kernels under compute-sanitizer."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest

import ctc_sweep
import recurrent_sweep
import reduce_sweep
import transducer_sweep
import window_sweep
from window_support import check_conv, check_pool


def test_the_window_sweep_is_right(device):
    window_sweep.sweep(device, check_conv, check_pool)


@pytest.mark.cuda
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("sweep", "tool"),
    [
        *itertools.product(
            [ctc_sweep, transducer_sweep, window_sweep], ["memcheck", "racecheck", "synccheck"]
        ),
        *itertools.product([recurrent_sweep], ["memcheck", "synccheck"]),
        (reduce_sweep, "memcheck"),
    ],
)
def test_the_sweep_is_clean(sweep, tool):
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=seqfuse"]
    result = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, sweep.__file__, tool],
        # Without the caching allocator, each tensor has bounds of its own.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": str(int(tool == "memcheck"))},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert "swept" in result.stdout
