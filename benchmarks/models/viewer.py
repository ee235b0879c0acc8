"""Drives `attnhead view` in a browser on a long text, and times each kind of step."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from playwright.sync_api import sync_playwright
from transformers import AutoTokenizer

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
import attnhead_ext as ah
from command_line import markdown_table, start

MODEL, TOKENS, TOKENS_IN_FILE, REPEATS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8000, 1000, 8


def steps(page: Any) -> dict[str, Callable[[int], object]]:
    """Each takes the number of its repeat. Clicks are sent without the driver's own waiting."""

    def click(name: str, shift: bool = False) -> None:
        page.dispatch_event(f'[id="{name}"]', "click", {"shiftKey": shift})

    def column(n: int) -> None:
        page.evaluate(f"location.hash = 'head={3 * n}.1&direction=to&word=0-{900 * n}'")
        page.wait_for_function(
            f"() => document.getElementById('head').textContent === 'Head {3 * n}.1'"
        )

    return {
        "another head": lambda n: click(f"head-{3 * n}.{n}"),
        "another word": lambda n: click(f"token-0-{7900 - 900 * n}"),
        "zooming in": lambda _: click("closer"),
        "zooming out": lambda _: click("further"),
        "ranking by two words": lambda n: click(f"token-0-{90 * n}", shift=True),
        "another head, and what looks at another word": column,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file with at least 8,000 tokens")
    run, options = start(parser, has_device=False)
    tokenizer, table = (
        AutoTokenizer.from_pretrained(MODEL),
        markdown_table(f"{TOKENS} tokens", "", "median ms", "most ms"),
    )
    ids = tokenizer(options.text.read_text(encoding="utf-8"), verbose=False).input_ids
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        (file := Path(folder, "text.txt")).write_text(
            str(tokenizer.decode(ids[:TOKENS])), encoding="utf-8"
        )
        command = [sys.executable, "-m", "attnhead_ext", "view", MODEL, "--file", str(file)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout is not None
                address = server.stdout.readline().split()[1]
                page = playwright.chromium.launch(
                    executable_path=shutil.which("chromium")
                ).new_page()
                page.goto(address)
                for name, step in steps(page).items():
                    times = [1000 * _seconds(page, step, n) for n in range(REPEATS)]
                    table.add_row(name, f"{median(times):.0f}", f"{max(times):.0f}")
                peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
            finally:
                server.terminate()
    run.console.print(table, f"The server's peak was {int(peak[0]) / 2**20:.2f} GiB.")
    sent = ah.attach(ah.load(MODEL)).view(str(tokenizer.decode(ids[:TOKENS_IN_FILE])), tokenizer)
    run.console.print(
        f"The file for {TOKENS_IN_FILE} tokens has {len(sent.html.encode()) / 1e6:.1f} MB."
    )


def _seconds(page: Any, step: Callable[[int], object], number: int) -> float:
    """Until the browser has painted the result."""

    def settle() -> None:
        page.wait_for_function("() => document.body.ariaBusy === 'false'")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    settle()
    began = time.perf_counter()
    step(number)
    settle()
    return time.perf_counter() - began


if __name__ == "__main__":
    main()
