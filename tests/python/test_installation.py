"""The package as it is installed. CI runs this file against each kind of installation."""

import json

import pytest
import torch

import seqfuse
from seqfuse import _C, _compatibility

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
