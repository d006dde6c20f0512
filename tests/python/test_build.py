"""The build's decisions. Each test only configures, with stand-ins for torch and the compilers."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NVCC = shutil.which("nvcc")
needs_nvcc = pytest.mark.skipif(not NVCC, reason="needs the CUDA toolkit")
pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake"),
    pytest.mark.skipif(not shutil.which("ninja"), reason="needs Ninja"),
]


class Project:
    """A build folder beside a stand-in torch."""

    def __init__(self, folder):
        self.folder = folder
        self.torch = folder / "torch"
        (self.torch / "include/torch/csrc/api/include").mkdir(parents=True)
        for name in ["include/ATen/ATen.h", "lib/libtorch_cpu.so"]:
            (self.torch / name).parent.mkdir(parents=True)
            (self.torch / name).touch()
        self.install_torch("2.11.0+cu130", cuda="13.0")

    def install_torch(self, version, cuda):
        """With an old date, as uv does."""
        facts = f"\n__version__ = '{version}'\ncuda: Optional[str] = {cuda!r}\n"
        (self.torch / "version.py").write_text(facts)
        os.utime(self.torch / "version.py", (1, 1))
        for old in self.folder.glob("torch-*.dist-info"):
            old.rmdir()
        (self.folder / f"torch-{version}.dist-info").mkdir()

    def script(self, name, body):
        path = self.folder / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return str(path)

    def nvcc(self, version="13.0.88", knows=(75, 80, 86, 89, 90, 100, 110, 103, 120, 121)):
        """The real one, except in what it says of itself."""
        listing = " ".join(f"compute_{number}" for number in knows)
        return self.script(
            "nvcc",
            f'case "$1" in --version) echo V{version};; --list-gpu-arch) echo {listing};;\n'
            f'*) exec {NVCC} "$@";; esac',
        )

    def cmake(self, *arguments, succeeds=True, **variables):
        """Returns the output, with its line breaks undone."""
        kept = {
            name: os.environ[name] for name in ["PATH", "LD_LIBRARY_PATH"] if name in os.environ
        }
        result = subprocess.run(
            ["cmake", *arguments], env=kept | variables, capture_output=True, text=True, check=False
        )
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return " ".join((result.stdout + result.stderr).split())

    def configure(self, *options, **keywords):
        folders = ["-S", ROOT, "-B", self.folder / "build", f"-DSEQFUSE_TORCH_DIR={self.torch}"]
        return self.cmake(*folders, "-GNinja", "-DSEQFUSE_PYTHON=OFF", *options, **keywords)

    def start_building(self):
        """Does what a build does before it compiles anything."""
        return self.cmake("--build", self.folder / "build", "--target", "build.ninja")

    def commands(self, suffix):
        entries = json.loads((self.folder / "build/compile_commands.json").read_text())
        return {entry["command"] for entry in entries if entry["file"].endswith(suffix)}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@needs_nvcc
def test_default_architectures_are_those_nvcc_knows_with_ptx_at_both_ends(project):
    output = project.configure(CUDACXX=project.nvcc(knows=(50, 70, 75, 80, 86, 90, 100, 103)))
    assert "for compute_75 sm_80 sm_90 sm_100 compute_100 " in output
    assert all("code=[compute_100,sm_100]" in command for command in project.commands(".cu"))


@needs_nvcc
@pytest.mark.parametrize(
    ("request_", "built"),
    [
        ("5.0;7.0 8.0;9.0a+PTX", "sm_80 sm_90a compute_90a"),
        ("Ampere", "sm_80 sm_86 compute_86"),
        ("9.0 99.0", "sm_90 compute_121"),
    ],
)
def test_torch_cuda_arch_list_is_honoured(project, request_, built):
    output = project.configure(CUDACXX=project.nvcc(), TORCH_CUDA_ARCH_LIST=request_)
    assert f"for {built} --" in output


@needs_nvcc
@pytest.mark.parametrize(
    ("request_", "message"), [("6.1", "7.5 or newer"), ("sm90", "cannot read")]
)
def test_a_useless_architecture_list_is_refused(project, request_, message):
    output = project.configure(
        succeeds=False, CUDACXX=project.nvcc(), TORCH_CUDA_ARCH_LIST=request_
    )
    assert message in output


@needs_nvcc
def test_a_host_compiler_too_new_for_nvcc_is_named(project):
    compiler = project.script(
        "g++-99",
        'case "$1" in --version) echo g++ 99.1;; *) exec g++ -U__GNUC__ -D__GNUC__=99 "$@";; esac',
    )
    output = project.configure(succeeds=False, CUDACXX=project.nvcc(), CUDAHOSTCXX=compiler)
    assert re.search(r"CUDA 13.0.88 .* host compiler .*g\+\+ 99.1.* Point CUDAHOSTCXX", output)


def test_a_toolkit_of_another_major_version_is_named(project):
    output = project.configure(succeeds=False, CUDACXX=project.nvcc("12.8.93"))
    assert re.search(r"built with CUDA 13.0, but .* is CUDA 12.8.93. Point CUDA_HOME", output)


def test_a_cuda_torch_without_a_toolkit_builds_for_the_cpu(project):
    output = project.configure(CUDACXX=str(project.folder / "absent"))
    assert "building for the CPU alone: no CUDA toolkit was found. Install CUDA 13.0" in output
    assert project.commands(".cpp") and not project.commands(".cu")


def test_cuda_can_be_demanded_or_declined(project):
    assert "building for the CPU alone" in project.configure("-DSEQFUSE_CUDA=OFF")
    project.install_torch("2.11.0+cpu", cuda=None)
    assert "2.11.0+cpu has no CUDA" in project.configure("-DSEQFUSE_CUDA=ON", succeeds=False)


def test_an_old_torch_is_refused(project):
    project.install_torch("2.9.1", cuda=None)
    assert re.search(
        "needs torch 2.11 or newer, but .* is 2.9.1", project.configure(succeeds=False)
    )


def test_another_torch_rebuilds_an_existing_folder(project):
    project.configure(SEQFUSE_CUDA="OFF")
    before = project.commands("missing_cuda.cpp")
    project.install_torch("2.12.0+cu130", cuda="13.0")
    assert "torch 2.12.0" in project.start_building()
    assert before and before.isdisjoint(project.commands("missing_cuda.cpp"))


@needs_nvcc
def test_another_toolkit_rebuilds_an_existing_folder(project):
    project.configure(f"-DCMAKE_CUDA_COMPILER={project.nvcc('13.0.88')}")
    before = project.commands(".cu")
    project.nvcc("13.1.7")
    assert "CUDA 13.1.7" in project.start_building()
    assert before and before.isdisjoint(project.commands(".cu"))


def test_no_half_operator_or_atomic_can_clash_with_a_toolkit():
    clash = re.compile(r"operator\W+\([^)]*__(half|nv_bfloat16)|__device__[^;(]* atomic[A-Z]\w*\(")
    sources = list((ROOT / "csrc/cuda").rglob("*.cu*"))
    assert sources
    assert [path.name for path in sources if clash.search(path.read_text())] == []


def test_the_sdist_holds_every_source_and_no_binary(tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns("build", ".*", "*.egg-info"))
    code = "from setuptools import build_meta; build_meta.build_sdist('..')"
    subprocess.run([sys.executable, "-c", code], cwd=copy, capture_output=True, check=True)
    with tarfile.open(next(tmp_path.glob("seqfuse-*.tar.gz"))) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    patterns = ["CMakeLists.txt", "cmake/*", "csrc/**/*", "python/seqfuse/*.py*", "LICENSE"]
    assert {str(path.relative_to(ROOT)) for one in patterns for path in ROOT.glob(one)} <= held
    assert not [name for name in held if name.endswith((".so", "_built_with.json"))]
