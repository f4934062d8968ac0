"""Take steps of other machines' runs, through luigid and a shared store."""

import argparse
from functools import partial

from converters.errors import EngineryError
from pipelines.commands.options import add_machines, add_store
from pipelines.execution.quiet import quiet_luigi
from pipelines.execution.scheduling import Scheduling, takes
from pipelines.execution.worker import serve
from pipelines.request import as_names
from pipelines.store.store import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    add_machines(parser)
    parser.add_argument(
        "--target", action="append", metavar="T", help="build only for this target; may be repeated"
    )
    parser.add_argument(
        "--idle", type=float, metavar="S", help="exit after this many seconds with no run (default: never)"
    )


def run(args: argparse.Namespace) -> int:
    if not args.scheduler:
        raise EngineryError("A worker needs a scheduler.", "Give --scheduler the URL of your luigid.")
    with quiet_luigi():
        serve(
            Store(args.store),
            Scheduling(max(1, args.workers), args.scheduler),
            partial(takes, args.take, as_names(args.target)),
            args.idle,
        )
    return 0
