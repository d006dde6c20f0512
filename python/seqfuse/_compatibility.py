"""Checks that the compiled library fits the running torch. Otherwise it would fail to load, with
only a mangled symbol for a message."""

import json
import shlex
from importlib import metadata
from pathlib import Path

import torch


def rebuild_command() -> str:
    """The command that builds this installation again, from where it came."""
    try:
        origin = json.loads(metadata.distribution("seqfuse").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    checkout = Path(__file__).resolve().parents[2]
    if not origin and (checkout / "Makefile").exists():
        return f"make -C {shlex.quote(str(checkout))} build"
    source = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        source = f"{vcs['vcs']}+{source}@{vcs['commit_id']}"
    source = shlex.quote(source) if source and not source.endswith(".whl") else "SEQFUSE_SOURCE"
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    return f"python -m pip install --force-reinstall --no-deps --no-cache-dir {editable}{source}"


def check_torch(record: Path) -> None:
    """`record` is the file in which the build noted its torch and its CUDA toolkit, if any."""
    if not record.exists():
        raise ImportError(f"seqfuse in {record.parent} is not built. Run: {rebuild_command()}")
    built = json.loads(record.read_text(encoding="utf-8"))
    cuda = torch.version.cuda or ""
    torch_fits = built["torch"].split(".")[:2] == torch.__version__.split(".")[:2]
    cuda_fits = not built["toolkit"] or built["toolkit"].split(".")[0] == cuda.split(".")[0]
    if not (torch_fits and cuda_fits):
        raise ImportError(
            f"seqfuse was built with torch {built['torch']} (CUDA {built['toolkit'] or 'absent'}), "
            f"but is running with torch {torch.__version__} (CUDA {cuda or 'absent'}). "
            f"Rebuild it in this environment: {rebuild_command()}"
        )
