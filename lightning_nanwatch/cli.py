"""The ``nanwatch`` command. It exits with 0 if all is well, 1 if a fault is there, and 2 if it could not tell."""

import argparse
import os
import sys
from collections.abc import Sequence

from lightning_nanwatch.base.text import show
from lightning_nanwatch.commands import inspect, replay
from lightning_nanwatch.reporting import incident_files, records_csv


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
    listing = commands.add_parser("show", help="list and print a run's incidents")
    listing.add_argument("dir", help="an incident's folder, or any folder above it")
    listing.set_defaults(run=lambda options: _show(options.dir))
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


def _show(path: str) -> int:
    incidents = {}
    status = 0
    for folder in incident_files.incident_folders(path):
        try:
            incidents[folder] = incident_files.read_incident(folder)
        except incident_files.UnreadableFile as error:
            show(f"nanwatch: {error}", file=sys.stderr)
            status = 2
    if incidents or not status:
        noun = "incident" if len(incidents) == 1 else "incidents"
        show(f"{len(incidents) or 'No'} {noun} under {path}")
    for found in incidents.values():
        show(f"  step {found.step}: {found.count} x {found.culprit} ({found.stage}, {found.kind}): {found.outcome}")
    for folder, incident in incidents.items():
        title = f"{folder} (can be replayed)" if incident_files.has_replay(folder) else folder
        show(f"\n{title}\n{incident}")
    for folder in dict.fromkeys(folder.rpartition("/")[0] for folder in incidents):
        if count := records_csv.count_rows(folder):
            show(f"\n{count} {'record is' if count == 1 else 'records are'} listed in {folder}/{records_csv.FILE_NAME}")
    return status


if __name__ == "__main__":
    sys.exit(main())
