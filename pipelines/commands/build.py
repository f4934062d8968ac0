"""Build engines from a model, or from a config: export, clean, calibrate, prepare, build and check."""

import argparse
import sys

from converters.errors import EngineryError
from pipelines.api import build
from pipelines.commands import source_options
from pipelines.commands.one_line import config_hint, from_source
from pipelines.commands.options import add_run, finish, request_of
from pipelines.stages import TASKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=source_options.SOURCE)
    add_run(parser)
    text = "stop after one of: %(choices)s"
    parser.add_argument("--until", choices=TASKS, default=TASKS[-1], metavar="TASK", help=text)
    source_options.add_source_options(parser)
    parser.epilog = (
        f"With SOURCE, --target takes {source_options.TARGET}, and --precision {source_options.PRECISION}."
    )


def run(args: argparse.Namespace) -> int:
    request = request_of(args, args.until)
    if args.source is not None:
        request = from_source(args, request)
    elif option := next((name for name in source_options.OPTIONS if getattr(args, name) is not None), None):
        fix = "Name the model, as in `enginery build best.pt`, or set that key in the config."
        raise EngineryError(f"--{option} goes with a SOURCE, and none is given.", fix)
    status = finish(build(request))
    if status and args.source is not None:
        print(config_hint(request), file=sys.stderr)
    return status
