"""Build what is missing, then write a locked, reproducible archive."""

import argparse

from pipelines.api import run_release
from pipelines.commands.options import add_run, finish, request_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("version", help="such as 1.4.0")
    add_run(parser)
    text = "release even so: failed builds are left out, and kits go in as kits"
    parser.add_argument("--allow-incomplete", action="store_true", help=text)
    text = "put the samples' names in the lock, and leave the samples that a kit records in it"
    parser.add_argument("--include-samples", action="store_true", help=text)


def run(args: argparse.Namespace) -> int:
    choices = {"allow_incomplete": args.allow_incomplete, "include_samples": args.include_samples}
    return finish(run_release(args.version, request_of(args), **choices))
