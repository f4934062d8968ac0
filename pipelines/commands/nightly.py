"""Build the whole matrix past any failure, and compare it with the accepted figures."""

import argparse
import os

from pipelines.api import run_nightly
from pipelines.commands.options import add_run, finish, request_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    add_run(parser, workers=min(cores, 8))
    parser.add_argument("--accept", action="store_true", help="compare with this run's figures from now on")


def run(args: argparse.Namespace) -> int:
    return finish(run_nightly(request_of(args), accept=args.accept))
