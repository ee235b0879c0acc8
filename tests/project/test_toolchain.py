"""What each kind of machine gets from the build. The driver and an old nvcc are stand-ins."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import emulator
import toolchain
from toolchain import architectures, backend

ROOT = toolchain.CSRC.parent

DRIVER = """
static const int gpus[] = {%(gpus)s};  // ends with 0
extern "C" {
int cuInit(unsigned) { return gpus[0] ? 0 : 100; }
int cuDriverGetVersion(int* version) { return *version = %(version)d, 0; }
int cuDeviceGetCount(int* count) { return *count = sizeof gpus / sizeof *gpus - 1, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute != 75 && attribute != 76) return 1;
  return *value = attribute == 75 ? gpus[device] / 10 : gpus[device] %% 10, 0;
}
}
"""
NVCC = """#!/bin/sh
case $1 in
  --version) echo "Cuda compilation tools, release %(version)s, V%(version)s.1";;
  --list-gpu-arch) for n in 70 75 80 86 89 90; do echo compute_$n; done;;
esac
"""
PLAN = "import toolchain; print(toolchain.plan_build().record())"


class Machine:
    """At first it has no driver, no toolkit and no Python package."""

    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "cuda"
        (self.home / "lib64").mkdir(parents=True)  # as in an image with only the CUDA runtime
        self.variables = {
            "PATH": os.environ["PATH"],
            "CUDA_HOME": str(self.home),
            "LD_LIBRARY_PATH": str(folder),
            "PYTHONPATH": f"{toolchain.CSRC}:{folder / 'first'}:{folder / 'second'}",
        }
        self.driver(0)

    def driver(self, version, *gpus):
        source = DRIVER % {"version": version, "gpus": ", ".join(map(str, [*gpus, 0]))}
        command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", self.folder / "libcuda.so.1"]
        subprocess.run(command, input=source, text=True, check=True)
        return self

    def nvcc(self, version, root=None):
        path = (root or self.home) / "bin" / "nvcc"
        path.parent.mkdir(parents=True)
        path.write_text(NVCC % {"version": version})
        path.chmod(0o755)
        return self

    def real_nvcc(self):
        self.variables["CUDA_HOME"] = str(emulator.toolkit().root)
        return self

    def wheel(self, site, name, version):
        info = self.folder / site / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        return self

    def run(self, *arguments, **variables):
        command = [sys.executable, *arguments]
        environment = self.variables | variables
        return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)

    def says(self, code, **variables):
        done = self.run("-S", "-c", code, **variables)
        return done.stdout + done.stderr

    def record(self, **variables):
        return json.loads(self.says(PLAN, **variables))

    def requirements(self, **variables):
        code = "from toolchain.plan import build_requirements as x; print(*x())"
        return self.says(code, **variables).split()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_laptop_gets_the_cpu_kernels(machine):
    assert machine.requirements() == []
    record = machine.record()
    assert record["nvcc"] is None
    assert "nvcc was not found" in record["left_out"]


def test_a_cpu_only_build_has_no_cuda_source():
    left_out = set(toolchain.sources(with_cuda=True)) - set(toolchain.sources(with_cuda=False))
    assert {path.name for path in left_out if path.suffix != ".cu"} == {"bind_cuda.cpp"}
    assert all(path.suffix == ".cpp" for path in toolchain.sources(with_cuda=False))


@pytest.mark.parametrize(
    ("driver", "gpus", "expected", "left_out"),
    [
        (0, [], ["7.5", "8.0+PTX", "9.0"], ""),
        (12040, [], ["7.5", "8.0+PTX", "9.0"], ""),
        (12020, [90, 86, 86], ["8.6", "9.0+PTX"], ""),  # an older driver of the same major version
        (13000, [61, 89], ["8.9+PTX"], "6.1 was left out"),
        (13000, [120], ["8.0+PTX"], "nvcc 12.4 does not know architecture 12.0"),
        (12040, [70], [], "this machine's is 7.0"),
    ],
)
def test_it_builds_for_the_visible_gpus(machine, driver, gpus, expected, left_out):
    record = machine.driver(driver, *gpus).nvcc("12.4").record()
    assert record["architectures"] == expected
    assert left_out in record["left_out"]
    assert bool(left_out) == bool(record["left_out"])


def test_a_toolkit_that_is_too_old_gives_a_cpu_only_build(machine):
    record = machine.driver(12020, 80).nvcc("11.8").record()
    assert record["nvcc"] is None
    assert "is for CUDA 11.8, and they need 12.0" in record["left_out"]
    assert "cuda-nvcc-impl=12.2" in record["left_out"]


@pytest.mark.parametrize("old_nvcc", [False, True])
def test_a_gpu_without_a_usable_nvcc_gets_nvidias_wheels(machine, old_nvcc):
    machine.driver(13000, 90)
    if old_nvcc:
        machine.nvcc("11.8")
    assert "nvidia-cuda-nvcc==13.0.*" in machine.requirements()
    assert "pip install 'nvidia-cuda-nvcc==13.0.*'" in machine.record()["left_out"]

    # pip's isolated build has torch's packages in one folder, and those asked for in another.
    machine.wheel("second", "nvidia-cuda-runtime", "13.2.51")
    assert {x.partition("==")[2] for x in machine.requirements()} == {"13.2.*"}
    machine.wheel("first", "nvidia-cuda-nvcc", "13.2.78")
    machine.wheel("first", "nvidia-cuda-runtime", "13.5.1")
    machine.nvcc("13.2", machine.folder / "first/nvidia/cu13")
    assert machine.record()["nvcc"] == "13.2"
    runtime = machine.says("import toolchain; print(toolchain.usable_toolkit().runtime)")
    assert runtime.strip() == str(machine.folder / "second/nvidia/cu13")

    machine.driver(12080, 90)
    assert machine.requirements() == []
    assert "pip has nvcc only from CUDA 13 on" in machine.record()["left_out"]


def test_pip_is_asked_for_the_wheels(monkeypatch):
    assert 'build-backend = "toolchain.backend"' in (ROOT / "pyproject.toml").read_text()
    monkeypatch.setattr(backend, "build_requirements", lambda: ["nvcc"])
    assert backend.get_requires_for_build_wheel() == ["nvcc"]
    assert backend.get_requires_for_build_editable({}) == ["nvcc"]


def test_an_empty_cuda_home_asks_for_a_cpu_only_build(machine):
    machine.driver(13000, 90)
    (machine.home / "lib64").rmdir()
    assert machine.requirements() == []
    assert "CUDA_HOME was an empty folder" in machine.record()["left_out"]


def test_a_toolkit_that_is_newer_than_the_driver_stops_the_build(machine):
    machine.driver(12040, 80).nvcc("13.0")
    assert "driver cannot run: it takes CUDA 12.4" in machine.says(PLAN)
    assert machine.record(TORCH_CUDA_ARCH_LIST="9.0")["architectures"] == ["9.0"]


def test_a_rejected_host_compiler_stops_setup_py_at_once(machine):
    compiler = machine.folder / "gcc-99"
    compiler.write_text('#!/bin/sh\nexec gcc -U__GNUC__ -D__GNUC__=99 "$@"\n')
    compiler.chmod(0o755)
    temporary = machine.folder / "objects"
    done = machine.real_nvcc().run("setup.py", "build_ext", "-t", temporary, CC=str(compiler))
    assert done.returncode == 1
    assert "unsupported GNU version" in done.stderr
    assert "CC=gcc-12" in done.stderr
    assert "Traceback" not in done.stderr
    assert not temporary.exists()


def test_setup_py_finds_a_gpu_that_torch_cannot_start(machine):
    """So it is when pip's isolated build has a torch for CUDA 13, and the driver takes CUDA 12."""
    code = (
        "import runpy, sys, torch; from torch.utils import cpp_extension;"
        "torch.cuda._device_count_nvml = lambda: 1;"
        "cpp_extension.BuildExtension.run = lambda x: print(x.extensions[0].extra_compile_args);"
        f"sys.argv = ['setup.py', 'build_ext', '-t', '{machine.folder}'];"
        "runpy.run_path('setup.py')"
    )
    done = machine.driver(12040, 86).nvcc("12.4").run("-c", code)
    assert "code=sm_86" in done.stdout, done.stderr
    assert '"nvcc": "12.4"' in (machine.folder / "build_record.inc").read_text()


def test_the_record_tells_builds_apart(machine):
    machine.nvcc("12.4")
    changes = ({}, {"TORCH_CUDA_ARCH_LIST": "9.0"}, {"ATTNHEAD_SM90_CHOICE": "1"})
    ids = [machine.record(**variables)["id"] for variables in changes]
    copy = shutil.copytree(toolchain.CSRC, machine.folder / "csrc")
    assert machine.record(PYTHONPATH=str(copy))["id"] == ids[0]
    (copy / "cuda" / "launch.cuh").write_text("// edited")
    assert len({*ids, machine.record(PYTHONPATH=str(copy))["id"]}) == 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("7.5;8.0+PTX;9.0", ["sm_75", "compute_80", "sm_80", "sm_90a"]),
        ("9.0a", ["sm_90a"]),
        ("9.0+PTX", ["compute_90", "sm_90a"]),
        ("7.0 8.6;12.0", ["sm_120", "sm_86"]),
        ("10.0", ["compute_80", "sm_80"]),
        ("Ada", ["compute_89", "sm_89"]),
    ],
)
def test_architecture_lists(text, expected):
    chosen = architectures.buildable(architectures.parse(text), {70, 75, 80, 86, 89, 90, 120})
    assert [flag.split(",code=")[1] for flag in toolchain.gencode_flags(chosen)] == expected


@pytest.mark.parametrize(("text", "message"), [("sm80", "has 'sm80'"), ("6.1", "7.5 or later")])
def test_bad_architecture_lists(machine, text, message):
    assert message in machine.nvcc("12.4").says(PLAN, TORCH_CUDA_ARCH_LIST=text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [x for x in toolchain.sources(True) if x.suffix == ".cu"], ids=lambda x: x.name
)
def test_the_oldest_nvcc_compiles_each_kernel(source, tmp_path):
    """For sm_90a, where no kernel is left empty. `.ci/run` installs that toolkit."""
    nvcc = Path(os.environ.get("ATTNHEAD_OLDEST_CUDA_HOME", tmp_path), "bin", "nvcc")
    if not nvcc.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no ATTNHEAD_OLDEST_CUDA_HOME")
    assert "release 12.0" in subprocess.check_output([nvcc, "--version"], text=True)
    flags = [*emulator.nvcc_flags(), *toolchain.gencode_flags(architectures.parse("9.0"))]
    subprocess.run([nvcc, *flags, "-c", source, "-o", tmp_path / "kernel.o"], check=True)
