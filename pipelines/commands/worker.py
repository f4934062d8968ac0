"""Take steps of other machines' runs, through luigid and a shared store."""

import argparse
from functools import partial

from converters.errors import EngineryError
from pipelines.commands.options import add_machines, add_store
from pipelines.execution.scheduling import Scheduling, takes
from pipelines.execution.worker import serve
from pipelines.request import as_names
from pipelines.store.store import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    add_machines(parser)
    text = "build only for this target; may be repeated"
    parser.add_argument("--target", action="append", metavar="T", help=text)
    text = "exit after this many seconds with no run (default: never)"
    parser.add_argument("--idle", type=float, metavar="S", help=text)


def run(args: argparse.Namespace) -> int:
    if not args.scheduler:
        raise EngineryError("A worker needs a scheduler.", "Give --scheduler the URL of your luigid.")
    wanted = partial(takes, args.take, as_names(args.target))
    serve(Store(args.store), Scheduling(max(1, args.workers), args.scheduler), wanted, args.idle)
    return 0
