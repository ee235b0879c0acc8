"""The `attnhead` command. Its flags are public; this module is not."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version

from attnhead_ext.cli._check import check


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="attnhead", description="Attention heads on hand-written CUDA and CPU kernels."
    )
    parser.add_argument("--version", action="version", version=version("attnhead_ext"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "run every kernel that this machine can, against the reference and beside torch"
    commands.add_parser("check", help=summary, description=summary).set_defaults(run=check)
    status: int = parser.parse_args(arguments).run()
    return status
