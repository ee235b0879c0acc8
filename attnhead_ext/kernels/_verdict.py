"""What the self-check found on a GPU, kept in the user's cache folder."""

import ctypes
import hashlib
import json
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from attnhead_ext.kernels import _build

_FORMAT = 1


@dataclass(frozen=True)
class Setup:
    """A verdict holds only for these three."""

    gpu: str
    driver: str
    build: str

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:16]
        return cache_folder() / f"check-{digest}.json"


@dataclass(frozen=True)
class Verdict:
    """Of families of kernels. One that is in neither list could not be checked to the end."""

    passed: list[str]
    failed: list[str]
    hopper_is_faster: bool


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "attnhead_ext")


def setup_of(device: int) -> Setup:
    return Setup(torch.cuda.get_device_name(device), driver_version(), _build.BUILD.id)


def driver_version() -> str:
    """Its release where Linux shows that, which WSL does not, and the newest CUDA that it takes."""
    cuda, release = ctypes.c_int(), []
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))
        release = re.findall(r" \d+\.[\d.]+ ", Path("/proc/driver/nvidia/version").read_text())[:1]
    takes = f"for CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10}" if cuda.value else "none"
    return f"{''.join(release)}{takes}".strip()


def load(setup: Setup) -> Verdict | None:
    """A record that is damaged or cannot be read counts as none."""
    try:
        record = json.loads(setup.path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    match record:
        case {"passed": [*passed], "failed": [*failed], "hopper_is_faster": bool(is_faster)} if (
            record.get("format") == _FORMAT and record.get("setup") == asdict(setup)
        ):
            return Verdict(passed, failed, is_faster)
    return None


def save(setup: Setup, verdict: Verdict) -> None:
    """A process that reads the record meanwhile sees the old one or the new one, whole."""
    record = {"format": _FORMAT, "setup": asdict(setup), **asdict(verdict)}
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        draft = Path(folder, "draft")
        draft.write_text(json.dumps(record, indent=2) + "\n")
        draft.replace(setup.path)
