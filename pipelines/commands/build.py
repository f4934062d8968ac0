"""Build engines: export, clean, calibrate, prepare, build and check."""

import argparse

from pipelines.api import build
from pipelines.commands.options import add_run, finish, request_of
from pipelines.stages import TASKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    text = "stop after one of: %(choices)s"
    parser.add_argument("--until", choices=TASKS, default=TASKS[-1], metavar="TASK", help=text)


def run(args: argparse.Namespace) -> int:
    return finish(build(request_of(args, args.until)))
