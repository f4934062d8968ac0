"""Inspect a model, and write a commented config that builds it."""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from converters.errors import EngineryError
from converters.frontends.starter import starter_config
from pipelines.store.atomic import write_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_file", type=Path, metavar="MODEL_FILE", help="the model's file or folder")
    text = "the file to write (default: %(default)s)"
    parser.add_argument("--config", type=Path, default=Path("enginery.yaml"), metavar="F", help=text)
    parser.add_argument("--force", action="store_true", help="overwrite it if it exists")


def run(args: argparse.Namespace) -> int:
    if args.config.exists() and not args.force:
        fix = "Name another file with --config, or add --force."
        raise EngineryError(f"{args.config} exists already.", fix)
    with _log_held_back():
        text = starter_config(args.model_file.absolute(), args.config.absolute().parent)
    write_bytes(args.config, text.encode())
    print(f"Wrote {args.config}. Look it over, then run: enginery build --config {args.config}")
    return 0


@contextmanager
def _log_held_back() -> Iterator[None]:
    """A framework's process writes banners and tracebacks. They show only if an error points to them."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        terminal = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            try:
                yield
            finally:
                sys.stderr.flush()
                os.dup2(terminal, 2)
                os.close(terminal)
        except EngineryError as error:
            if re.search(r"\blog\b", error.fix):
                log.seek(0)
                print(f"The log:\n{log.read()}", file=sys.stderr)
            raise
