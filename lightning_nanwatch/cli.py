"""The ``nanwatch`` command. It exits with 0 if all is well, 1 if a fault is there, and 2 if it could not tell."""

import argparse
import os
import sys
from collections.abc import Sequence

from lightning_nanwatch.base.text import show
from lightning_nanwatch.commands import inspect, replay, reports


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status = options.run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except Exception as error:
        kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
        show(f"nanwatch: {kind}{' '.join(str(error).split())}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nanwatch", description=__doc__.replace("``", ""))
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="print the runs' summaries; exits with 1 if one is suspect or failed")
    check.add_argument("dir", help="a run's incident directory, or any folder above it")
    check.set_defaults(run=lambda options: reports.check(options.dir))
    listing = commands.add_parser("show", help="print a run's summary and its incidents")
    listing.add_argument("dir", help="an incident's folder, or any folder above it")
    listing.set_defaults(run=lambda options: reports.show_all(options.dir))
    rerun = commands.add_parser("replay", help="run an incident's step again; exits with 1 if the fault is still there")
    rerun.add_argument("dir", help="the folder of an incident saved with save='replay', or a folder above it")
    rerun.add_argument("--model", metavar="MODULE:NAME", help="a function or class that makes the LightningModule")
    rerun.add_argument("--config", metavar="YAML", help="a LightningCLI file whose 'model' section makes it")
    rerun.add_argument("--precision", choices=replay.PRECISIONS, help="default: as it ran")
    rerun.add_argument("--device", default="cpu", choices=["cpu", "cuda", "mps"], help="default: cpu")
    rerun.add_argument("--pdb", action="store_true", help="stop in the debugger at the culprit")
    rerun.add_argument("--repair", action="store_true", help="try the stable form; exits with 0 if that cures the step")
    rerun.set_defaults(run=replay.replay)
    scan = commands.add_parser("inspect", help="list a checkpoint's non-finite and near-limit tensors")
    scan.add_argument("file", help="a file of torch.save, such as a Lightning checkpoint, or a safetensors file")
    scan.set_defaults(run=lambda options: inspect.inspect(options.file))
    return parser


if __name__ == "__main__":
    sys.exit(main())
