"""Builds in place, then tests, sanitizes and benchmarks on a GPU, offline, within 8 minutes.

With --hopper it does the same for the sm_90 kernels, and times each choice of their tiles.
Each row of the closing table is a process with a time limit, and has a log in OUT_DIR.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).resolve().parents[2]
PYTHON = shlex.quote(sys.executable)
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "CI": ""}
# The tests' markers for each kernel family. Every test matches exactly one. Those for float32 count
# as blockwise, though most of them run the fused kernels.
FAMILIES = {
    "fused": "half and not staged and not hopper",
    "staged": "staged",
    "blockwise": "not half and not staged and not hopper",
    "hopper": "hopper",
}
HOPPER_CHOICES = 3  # the rows of the table in csrc/cuda/sm90/tuning.h
SDPA_BACKENDS = ("flash", "cudnn", "efficient")
REHEARSAL_SLOWDOWN = 10


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: int  # for each row
    rows: dict[str, str]  # the shell command of each
    together: bool = False  # rows that measure no time run at once


@dataclass(frozen=True)
class Outcome:
    row: str
    verdict: str
    seconds: float
    last_line: str


def stages(rehearsal: bool, hopper: bool = False) -> Iterator[Stage]:
    """A rehearsal tests on the emulator, measures on the CPU, and has no compute-sanitizer."""
    device, marker = ("cpu", "emulated") if rehearsal else ("cuda", "gpu")
    families = [name for name in FAMILIES if (name == "hopper") == hopper]
    build = f"{PYTHON} setup.py egg_info build_ext --inplace && echo built"
    yield Stage("build", 110, {"build": build})

    pytest = f"{PYTHON} -m pytest -q -p no:cacheprovider --ignore tests/kernels/emulated"
    tests = {
        f"{name} tests": f"OMP_NUM_THREADS=1 {pytest} -m '{marker} and {FAMILIES[name]}'"
        for name in families
    }

    def sanitized(family: str, tool: str) -> str:
        sanitizer = f"compute-sanitizer --tool {tool} --error-exitcode 1 --kernel-name kns=attnhead"
        # Under torch's caching allocator, an overrun would stay inside one large allocation.
        return (
            f"OMP_NUM_THREADS=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 {'' if rehearsal else sanitizer} "
            f"{PYTHON} benchmarks/gpu/small_cases.py {family} --device {device}"
        )

    tools = ("memcheck", "racecheck")
    checks = {f"{name} {tool}": sanitized(name, tool) for name in families for tool in tools}

    def script(name: str, options: str = "") -> str:
        return f"{PYTHON} benchmarks/{name}.py --device {device} {options}"

    def against(backend: str) -> str:
        # On the CPU, torch has only the first of these back ends.
        chosen = SDPA_BACKENDS[0] if rehearsal else backend
        dtype = "--dtype float32" if backend == "efficient" else ""  # which only that one takes
        return script("attention", f"--suite sweep --seconds 0.2 --sdpa {chosen} {dtype}")

    if hopper:
        yield Stage("tests", 80, tests | checks, together=True)
        yield from hopper_timings(against("cudnn"), script("gpu/rivals", "--seconds 0.2"))
        return
    # With a verdict of its own, so that a run leaves the user's as it was.
    verdict = 'XDG_CACHE_HOME="$OUT_DIR/cache"'
    check = f'{verdict} {PYTHON} -m attnhead_ext check --json "$OUT_DIR/check.json"'
    yield Stage("check", 115, {"attnhead check": check})
    yield Stage(
        "tests", 100, tests | {"main job": f"{verdict} {script('models/main_job')}"}, together=True
    )
    yield Stage("sanitizer", 80, checks, together=True)
    yield Stage("ceilings", 20, {"ceilings": script("gpu/ceilings")})
    timings = {f"against {name}": against(name) for name in SDPA_BACKENDS}
    yield Stage("benchmark", 37, timings)
    yield Stage("options", 20, {"options": script("options", "--seconds 0")})


def flex_stage(rehearsal: bool) -> Stage:
    """It runs only when named, since compiling torch's kernels takes minutes."""
    options = f"--device {'cpu' if rehearsal else 'cuda'} --seconds 0.2"
    return Stage("flex", 300, {"flex": f"{PYTHON} benchmarks/flex.py {options}"})


def hopper_timings(against_cudnn: str, rivals: str) -> Iterator[Stage]:
    """The other choices of tiles are built side by side, in folders of their own."""
    selected = "ATTNHEAD_KERNEL=sm90"
    yield Stage("benchmark", 37, {"choice 0": f"{selected} {against_cudnn}"})
    yield Stage("rivals", 65, {"rivals": f"{selected} {rivals}"})
    folders = {choice: f"build/choice_{choice}" for choice in range(1, HOPPER_CHOICES)}
    builds = {
        f"build choice {choice}": f"ATTNHEAD_SM90_CHOICE={choice} {PYTHON} setup.py build "
        f"--build-base {folder} --build-lib {folder}/lib && echo built"
        for choice, folder in folders.items()
    }
    yield Stage("sweep", 110, builds, together=True)
    timings = {
        f"choice {choice}": f"ls {folder}/lib/attnhead_ext/_C*.so && "
        f"PYTHONPATH={folder}/lib {selected} {against_cudnn}"
        for choice, folder in folders.items()
    }
    yield Stage("sweep", 37, timings)


def merged(chosen: Iterable[Stage]) -> Iterator[Stage]:
    """Neighbours that measure no time run as one stage."""
    for together, group in groupby(chosen, key=lambda stage: stage.together):
        if not together:
            yield from group
            continue
        parts = list(group)
        rows = {row: command for stage in parts for row, command in stage.rows.items()}
        yield Stage(parts[0].name, max(stage.seconds for stage in parts), rows, together)


def run_row(row: str, command: str, seconds: int, out_dir: Path) -> Outcome:
    log = out_dir / f"{row.replace(' ', '_')}.log"
    start = time.monotonic()
    with log.open("w") as file:
        # `timeout` ends the command's whole process group.
        status = subprocess.call(
            ["timeout", "--signal=KILL", str(seconds), "bash", "-c", command],
            cwd=ROOT,
            env=os.environ | ENVIRONMENT | {"OUT_DIR": str(out_dir.resolve())},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
        )
    elapsed = time.monotonic() - start
    verdict = "ok" if status == 0 else "TIMED OUT" if elapsed >= seconds else "FAILED"
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2][:100]
    return Outcome(row, verdict, elapsed, last_line)


def run_stage(stage: Stage, out_dir: Path, slowdown: int = 1) -> Iterator[Outcome]:
    run = partial(run_row, seconds=stage.seconds * slowdown, out_dir=out_dir)
    with ThreadPoolExecutor(len(stage.rows) if stage.together else 1) as pool:
        yield from pool.map(run, stage.rows, stage.rows.values())


def main(arguments: list[str] | None = None) -> int:
    names = sorted({stage.name for hopper in (False, True) for stage in stages(False, hopper)})
    parser = argparse.ArgumentParser(prog="gpu_check.sh", description=__doc__)
    parser.add_argument("out_dir", metavar="OUT_DIR", type=Path)
    parser.add_argument(
        "--stages", nargs="+", choices=[*names, "flex"], default=names, help="default: all but flex"
    )
    parser.add_argument("--rehearse", action="store_true", help="use the emulator and the CPU")
    parser.add_argument("--hopper", action="store_true", help="check and tune the sm_90 kernels")
    options = parser.parse_args(arguments)
    try:
        options.out_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make OUT_DIR: {error}")

    console = Console(highlight=False, markup=False, width=140, record=True)
    outcomes: list[Outcome] = []
    offered = [*stages(options.rehearse, options.hopper), flex_stage(options.rehearse)]
    for stage in merged(x for x in offered if x.name in options.stages):
        for outcome in run_stage(
            stage, options.out_dir, REHEARSAL_SLOWDOWN if options.rehearse else 1
        ):
            console.print(f"{outcome.row}: {outcome.verdict}")
            outcomes.append(outcome)
        if stage.name == "build" and outcomes[-1].verdict != "ok":
            break

    title = "Rehearsal: nothing here ran on a GPU" if options.rehearse else None
    table = Table("", "result", "seconds", "last line", title=title, title_justify="left", box=None)
    for outcome in outcomes:
        table.add_row(outcome.row, outcome.verdict, f"{outcome.seconds:.0f}", outcome.last_line)
    console.print(table)
    console.save_text(str(options.out_dir / "summary.txt"))
    return 0 if all(outcome.verdict == "ok" for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
