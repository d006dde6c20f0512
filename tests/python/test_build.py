"""The build's decisions. Each test only configures, with stand-ins for torch and the compilers."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv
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

    def path_with(self, nvidia_smi):
        self.script("nvidia-smi", nvidia_smi)
        return f"{self.folder}{os.pathsep}{os.environ['PATH']}"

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
def test_by_default_each_generation_gets_machine_code_and_the_newest_ptx(project):
    output = project.configure(CUDACXX=project.nvcc(knows=(50, 70, 75, 80, 86, 90, 100, 103)))
    assert "for sm_75 sm_80 sm_90a sm_100 compute_100 " in output
    assert all("code=[compute_100,sm_100]" in command for command in project.commands(".cu"))


@needs_nvcc
@pytest.mark.parametrize(
    ("request_", "built"),
    [
        ("5.0;7.0 8.0;9.0a+PTX", "sm_80 sm_90a compute_90a"),
        ("Ampere", "sm_80 sm_86 compute_86"),
        ("9.0 99.0", "sm_90a compute_121"),
        ("9.0+PTX", "sm_90a compute_90"),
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


@pytest.mark.parametrize("version", ["11.8.89", "12.4.131", "12.5.82"])
def test_an_old_toolkit_is_refused(project, version):
    project.install_torch("2.11.0+cu126", cuda="12.6")
    output = project.configure(succeeds=False, CUDACXX=project.nvcc(version))
    assert re.search(f"needs CUDA 12.6 or newer, but .* is CUDA {version}. Point CUDA_HOME", output)


@needs_nvcc
def test_the_oldest_toolkit_is_accepted(project):
    project.install_torch("2.11.0+cu128", cuda="12.8")
    assert "seqfuse: CUDA 12.6.20 for" in project.configure(CUDACXX=project.nvcc("12.6.20"))


def test_a_gpu_without_a_toolkit_is_an_error_unless_cuda_is_unwanted(project):
    machine = {"CUDACXX": str(project.folder / "absent"), "PATH": project.path_with("echo GPU 0")}
    output = project.configure(succeeds=False, **machine)
    assert re.search("has a GPU .* Install CUDA 13.0, .* SEQFUSE_CUDA=OFF", output)
    assert "building for the CPU alone" in project.configure("-DSEQFUSE_CUDA=OFF", **machine)
    project.install_torch("2.11.0+cpu", cuda=None)
    assert "building for the CPU alone" in project.configure("-DSEQFUSE_CUDA=", **machine)


def test_without_a_gpu_or_a_toolkit_the_build_is_for_the_cpu(project):
    path = project.path_with("echo No devices were found; exit 6")
    output = project.configure(CUDACXX=str(project.folder / "absent"), PATH=path)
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


def test_another_torch_rebuilds_the_glue_and_nothing_else(project):
    project.configure(SEQFUSE_CUDA="OFF")
    before = project.commands("")
    project.install_torch("2.12.0+cu130", cuda="13.0")
    assert "torch 2.12.0" in project.start_building()
    kernels = {command for command in before if re.search(r" -o CMakeFiles/\w+_kernels", command)}
    assert kernels < before
    assert before & project.commands("") == kernels
    assert [command for command in kernels if str(project.torch) in command] == []


@needs_nvcc
def test_another_toolkit_rebuilds_an_existing_folder(project):
    project.configure(f"-DCMAKE_CUDA_COMPILER={project.nvcc('13.0.88')}")
    before = project.commands(".cu")
    project.nvcc("13.1.7")
    assert "CUDA 13.1.7" in project.start_building()
    assert before and before.isdisjoint(project.commands(".cu"))


class Installation:
    """The CMake package of a configured project, beside empty libraries for these torches."""

    def __init__(self, project, *torches):
        self.project = project
        self.prefix = project.folder / "seqfuse"
        package = self.prefix / "lib/cmake/seqfuse"
        package.mkdir(parents=True)
        (self.prefix / "include").mkdir()
        shutil.copy(project.folder / "build/seqfuseConfig.cmake", package)
        shutil.copy(ROOT / "cmake/TorchTarget.cmake", package)
        for torch in torches:
            (self.prefix / f"lib/torch{torch}").mkdir()
            (self.prefix / f"lib/torch{torch}/libseqfuse.so").touch()

    def find(self, succeeds=True):
        """Configures examples/cpp. Returns the glue's folder and the other libraries that it
        would link, or else the output."""
        build = self.project.folder / "example"
        arguments = ["-S", ROOT / "examples/cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={self.prefix}"]
        output = self.project.cmake(*arguments, "-GNinja", succeeds=succeeds)
        if not succeeds:
            return output
        line = re.search("LINK_LIBRARIES = .*", (build / "build.ninja").read_text())[0]
        return {*re.findall(r"(torch[\d.]+)/libseqfuse\.so", line), *re.findall(r" -l(\w+)", line)}


def test_the_cmake_package_chooses_the_glue(project):
    project.configure(SEQFUSE_CUDA="OFF")
    installation = Installation(project, "2.11", "2.12")
    for minor in ["2.11", "2.12"]:
        project.install_torch(f"{minor}.1+cu130", cuda="13.0")
        assert installation.find() == {f"torch{minor}", "seqfuse_cuda", "torch_cpu", "c10"}
    project.install_torch("2.13.0", cuda=None)
    assert "built for torch 2.11, 2.12, but found torch 2.13.0" in installation.find(succeeds=False)


@needs_nvcc
def test_the_cmake_package_links_cuda_if_torch_has_it(project):
    project.configure(CUDACXX=project.nvcc("13.0.88"))
    installation = Installation(project, "2.11")
    assert installation.find() >= {"seqfuse_cuda", "torch_cuda", "c10_cuda"}
    project.install_torch("2.11.0+cpu", cuda=None)
    assert installation.find() == {"torch2.11", "torch_cpu", "c10"}
    project.install_torch("2.11.0+cu128", cuda="12.8")
    assert re.search("built for CUDA 13, but .* has CUDA 12.8", installation.find(succeeds=False))


# What a build front end does with setup.py, up to the choice of torch.
CHOOSE_TORCH = f"""
import runpy, sys, types, unittest.mock
setuptools = sys.modules["setuptools"] = unittest.mock.Mock()
sys.modules["setuptools.command.build_ext"] = types.SimpleNamespace(build_ext=object)
print(runpy.run_path({str(ROOT / "setup.py")!r})["users_torch"](), end="|")
print(setuptools.setup.call_args.kwargs["setup_requires"], end="")
"""


class Environments:
    """`target` and `other` each have a torch, and `bare` has none."""

    def __init__(self, folder):
        self.folder = folder
        for name in ["target", "other", "bare", "pip-build-env-1", "uv-build"]:
            venv.create(folder / name, symlinks=True)
        for name in ["target", "other"]:
            self.torch_of(name).mkdir()
            (self.torch_of(name) / "__init__.py").touch()

    def torch_of(self, name):
        return next((self.folder / name).glob("lib/*/site-packages")) / "torch"

    def build(self, front_end, isolation, path, **variables):
        """`front_end` starts setup.py in the environment `isolation`, and in another folder."""
        path = os.pathsep.join(str(self.folder / name / "bin") for name in path)
        python = self.folder / isolation / "bin/python"
        environment = {"PATH": f"{python.parent}{os.pathsep}{path}", "PYTHONPATH": "", **variables}
        command = [str(python), "-c", CHOOSE_TORCH]
        start = f"import subprocess; subprocess.run({command!r}, env={environment!r}, cwd='/')"
        result = subprocess.run(
            [front_end, "-c", start],
            cwd=self.folder,
            env={"PATH": path},
            capture_output=True,
            text=True,
            check=True,
        )
        return result.stdout or result.stderr


@pytest.fixture(scope="module")
def environments(tmp_path_factory):
    return Environments(tmp_path_factory.mktemp("environments"))


@pytest.mark.parametrize(
    ("pip", "path"),
    [
        ("{}/target/bin/python", ["bare"]),
        ("{}/target/bin/python", ["other"]),
        ("target/bin/python3", ["other"]),
        ("python", ["target", "other"]),
    ],
)
def test_pips_venv_isolation_finds_the_targets_torch(environments, pip, path):
    output = environments.build(pip.format(environments.folder), "pip-build-env-1", path)
    assert output == f"{environments.torch_of('target')}|[]"


def test_a_target_without_torch_gets_the_newest_and_not_anothers(environments):
    assert environments.build("bare/bin/python", "pip-build-env-1", ["other"]) == "|['torch']"


def test_a_target_that_cannot_be_told_is_refused_unless_torch_is_named(environments):
    (environments.folder / "target/bin/installer").symlink_to("python")
    arguments = "target/bin/installer", "pip-build-env-1", ["other"]
    assert re.match("seqfuse cannot tell .* Set SEQFUSE_TORCH_DIR", environments.build(*arguments))
    assert environments.build(*arguments, SEQFUSE_TORCH_DIR="named") == "named|[]"


def test_other_front_ends_take_the_activated_environment(environments):
    output = environments.build("other/bin/python", "uv-build", ["target"])
    assert output == f"{environments.torch_of('target')}|[]"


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
    assert not [name for name in held if name.endswith(".so")]
