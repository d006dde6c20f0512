"""The package as it is installed. CI runs this file against each kind of installation."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import seqfuse
from op_table import every_op, operator_calls
from seqfuse import _C, _compatibility
from seqfuse import __main__ as self_check

BUILT_WITH_CUDA = bool(_C.build_info().toolkit)


def test_build_info_describes_this_build():
    info = _C.build_info()
    assert info.version == seqfuse.__version__
    assert info.torch.split(".")[:2] == torch.__version__.split(".")[:2]
    assert bool(info.architectures) == BUILT_WITH_CUDA != bool(info.why_no_cuda)


@pytest.mark.parametrize(
    ("built", "named"),
    [
        ({"torch": "2.1.0", "toolkit": ""}, "torch 2.1.0"),
        ({"torch": torch.__version__, "toolkit": "9.2.88"}, "CUDA 9.2.88"),
    ],
)
def test_a_changed_torch_is_named_with_the_command_that_rebuilds(tmp_path, built, named):
    (tmp_path / "record").write_text(json.dumps(built))
    with pytest.raises(ImportError) as raised:
        _compatibility.check_torch(tmp_path / "record")
    for fact in [
        named,
        f"running with torch {torch.__version__}",
        _compatibility.rebuild_command(),
    ]:
        assert fact in str(raised.value)


def test_an_unbuilt_checkout_says_so(tmp_path):
    with pytest.raises(ImportError, match="is not built. Run: "):
        _compatibility.check_torch(tmp_path / "record")


def test_every_cpu_kernel_has_a_cuda_twin():
    """In a build for the CPU alone, the twin gives the remedy."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    ours = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("seqfuse::")]
    assert ours
    assert [name for name in ours if has(name, "CPU") and not has(name, "CUDA")] == []


@pytest.mark.skipif(BUILT_WITH_CUDA, reason="needs a build for the CPU alone")
@every_op
def test_a_cuda_tensor_gets_the_remedy_in_a_cpu_build(op):
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    for operator, arguments in operator_calls(op, op.inputs("cpu")).items():
        if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU):
            with pytest.raises(RuntimeError, match="built for the CPU alone: .* rebuild seqfuse"):
                operator.redispatch(cuda, *arguments)


def test_the_self_check_passes(device, tmp_path):
    command = [sys.executable, "-m", "seqfuse"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert re.search(rf"^{device}.*: ok, .*seqfuse works.$", output, re.MULTILINE | re.DOTALL)
    assert ("GPU code:     none: " in output) != BUILT_WITH_CUDA


def test_the_self_check_fails_with_a_remedy_on_wrong_results(monkeypatch, capsys):
    monkeypatch.setattr(seqfuse, "clip_grad_norm_", lambda *_: None)
    assert self_check.main() == 1
    assert re.search("cpu: FAILED.*Rebuild with: ", capsys.readouterr().out, re.DOTALL)


@pytest.fixture(scope="module")
def cpp_example(tmp_path_factory):
    if not (Path(seqfuse.cmake_prefix_path) / "lib/cmake").exists() or not shutil.which("cmake"):
        pytest.skip("needs CMake and an installed package")
    build = tmp_path_factory.mktemp("example")
    prefix = f"-DCMAKE_PREFIX_PATH={seqfuse.cmake_prefix_path}"
    source = Path(__file__).parents[2] / "examples/cpp"
    subprocess.run(["cmake", "-S", source, "-B", build, prefix], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "train_ctc"


@pytest.mark.toolchain
@pytest.mark.xdist_group("cpp_example")
def test_the_cpp_example_learns_without_python(cpp_example, device):
    assert "python" not in re.sub(
        r"=>.*", "", subprocess.check_output(["ldd", cpp_example], text=True)
    )
    output = subprocess.check_output([cpp_example, device.type], text=True)
    assert float(re.search(rf"symbol error rate on {device}: (\S+)", output)[1]) < 0.05
