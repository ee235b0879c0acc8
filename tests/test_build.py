import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import attnhead_ext
import toolchain
from attnhead_ext import _C


def targets_of(architectures):
    return [flag.split(",code=")[1] for flag in toolchain.gencode_flags(architectures)]


@pytest.mark.parametrize(
    ("architectures", "expected"),
    [
        (toolchain.DEFAULT_ARCHITECTURES, ["sm_75", "compute_80", "sm_80", "sm_90a"]),
        ("9.0a", ["sm_90a"]),
        ("9.0+PTX", ["compute_90", "sm_90a"]),
        ("7.0 8.6;12.0", ["sm_120", "sm_86"]),
        ("Ada", ["compute_89", "sm_89"]),
    ],
)
def test_architecture_lists(architectures, expected):
    assert targets_of(architectures) == expected


@pytest.mark.parametrize(
    ("architectures", "message"), [("sm80", "'sm80'"), ("6.1", "7.5 or later")]
)
def test_bad_architecture_lists(architectures, message):
    with pytest.raises(ValueError, match=message):
        toolchain.gencode_flags(architectures)


def test_without_nvcc_no_cuda_source_is_built(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert toolchain.find_cuda() is None
    left_out = set(toolchain.sources(with_cuda=True)) - set(toolchain.sources(with_cuda=False))
    assert {path.name for path in left_out if path.suffix != ".cu"} == {"bind_cuda.cpp"}
    assert all(path.suffix == ".cpp" for path in toolchain.sources(with_cuda=False))


def test_the_extension_links_neither_torch_nor_any_nvidia_library():
    lines = subprocess.check_output(["readelf", "--dynamic", _C.__file__], text=True).splitlines()
    needed = [line.split("[")[1] for line in lines if "(NEEDED)" in line]
    assert any(name.startswith("libstdc++") for name in needed)
    assert not [name for name in needed if name.startswith(("libtorch", "libc10", "libcu"))]


def python_says(code, folder):
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, capture_output=True, text=True
    )
    return result.stdout + result.stderr


def test_importing_needs_only_torch(tmp_path):
    code = (
        "import sys, torch; before = set(sys.modules); import attnhead_ext;"
        "print({name.split('.')[0] for name in set(sys.modules) - before}"
        " - sys.stdlib_module_names - {'torch'})"
    )
    assert "{'attnhead_ext'}" in python_says(code, tmp_path)


def test_importing_an_unbuilt_checkout_explains_itself(tmp_path):
    package = Path(attnhead_ext.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("*.so"))
    # An editable install's finder would supply the extension from the real checkout.
    code = (
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f)];"
        "import attnhead_ext"
    )
    assert "Start it in another folder" in python_says(code, tmp_path)
