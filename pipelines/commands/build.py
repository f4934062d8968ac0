"""Build engines from a model, or from a config: export, clean, calibrate, prepare, build and check."""

import argparse
import shlex
import sys
from dataclasses import replace

from converters.errors import EngineryError
from pipelines.api import build
from pipelines.commands import source_options
from pipelines.commands.options import add_run, finish, request_of
from pipelines.report.out_folder import opened
from pipelines.request import Request
from pipelines.stages import TASKS

CONFIG = "enginery.yaml"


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
        request = _from_source(args, request)
    elif option := next((name for name in source_options.OPTIONS if getattr(args, name) is not None), None):
        fix = "Name the model, as in `enginery build best.pt`, or set that key in the config."
        raise EngineryError(f"--{option} goes with a SOURCE, and none is given.", fix)
    return finish(build(request))


def _from_source(args: argparse.Namespace, request: Request) -> Request:
    """Writes the model's config into out/, and asks for all that it lists."""
    from pipelines.config.inspection import inspect_model

    if args.config or args.model:
        option = "--config" if args.config else "--model"
        raise EngineryError(f"{option} is for a config, but '{args.source}' names a model.", "Give only one.")
    source, choices = source_options.source_of(args.source), source_options.choices_of(args)
    if request.lock and isinstance(source, str):
        from pipelines.release.lock import read_lock

        locked = (name for name in read_lock(request.lock).commits if name.partition("@")[0] == source)
        source = next(locked, source)
    starter = inspect_model(source, request.out.absolute(), choices)
    config = request.out / CONFIG
    with opened(request.out) as folder:
        folder.recognise_reports()
        folder.update({CONFIG: starter.text.encode()})
    notes = [f"You had edited {config}. Your copy is now {path}." for path in folder.set_aside]
    notes += [f"The model does not state its {key}, so {config} holds a guess." for key in starter.guesses]
    print(*notes, f"{starter.summary} Its config is {config}.", sep="\n", file=sys.stderr)
    if starter.lacks_preprocess and choices.data and choices.data.suffix.lower() not in (".npy", ".npz"):
        raise EngineryError(
            "The model does not state how a picture becomes its input, and a guess would spoil every figure.",
            f"Fill in `preprocess` in {config}, then run: enginery build --config {shlex.quote(str(config))}",
        )
    return replace(request, configs=(config.absolute(),), targets=(), precisions=(), keeps_others=True)
