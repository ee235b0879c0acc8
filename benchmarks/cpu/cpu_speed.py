"""The CPU kernels against the machine's ceilings, torch and peers. Needs the extra `bench`."""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
import cpu_chart
import cpu_regimes
import cpu_sweep
from command_line import start


def main() -> None:
    sections = ["sweep", *cpu_regimes.SECTIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=sections, default=sections, help="default: all"
    )
    parser.add_argument("--output", type=Path, metavar="DIR", help="gets cpu.md and cpu.png")
    run, options = start(parser, has_device=False)
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)

    results = cpu_sweep.measure_all(run) if "sweep" in options.only else {}
    for table in cpu_sweep.tables(results):
        run.console.print(table)
    for name, section in cpu_regimes.SECTIONS.items():
        if name in options.only:
            run.console.print(section(run))
    if options.output:
        run.console.save_text(str(options.output / "cpu.md"))
        if results:
            cpu_chart.draw(results, options.output / "cpu.png")


if __name__ == "__main__":
    main()
