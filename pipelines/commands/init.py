"""Inspect a model, and write a commented config that builds it."""

import argparse
import shlex
from pathlib import Path

from converters.errors import EngineryError
from pipelines.commands import source_options
from pipelines.config.inspection import inspect_model
from pipelines.store.atomic import write_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=source_options.SOURCE)
    text = "the file to write (default: %(default)s)"
    parser.add_argument("--config", type=Path, default=Path("enginery.yaml"), metavar="F", help=text)
    parser.add_argument("--force", action="store_true", help="overwrite it if it exists")
    parser.add_argument("--target", action="append", metavar="T", help=source_options.TARGET)
    parser.add_argument("--precision", action="append", metavar="P", help=source_options.PRECISION)
    source_options.add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.config.exists() and not args.force:
        fix = "Name another file with --config, or add --force."
        raise EngineryError(f"{args.config} exists already.", fix)
    source, choices = source_options.source_of(args.source), source_options.choices_of(args)
    starter = inspect_model(source, args.config.absolute().parent, choices)
    write_bytes(args.config, starter.text.encode())
    print(starter.summary)
    command = f"enginery build --config {shlex.quote(str(args.config))}"
    print(f"Wrote {args.config}. Look it over, then run: {command}")
    return 0
