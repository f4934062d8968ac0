"""Report all that would stop a build on each target, with no GPU. Takes a config, or a bare ONNX file."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from converters.errors import EngineryError
from converters.frontends.files import check_file
from converters.precision.formats.table import PRECISIONS, PRECISIONS_IN_WORDS
from converters.settings.shapes import Span
from pipelines.commands.check_config import check_config
from pipelines.commands.options import add_selection, request_of
from pipelines.request import as_names
from targets.catalogue.lookup import resolve_platform
from targets.check.blocker import Blocker, errors_among
from targets.platform import Platform
from targets.settings.graph import GraphOptions, PlatformChoice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "an ONNX file, judged as it is, with no repair"
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help=text)
    add_selection(parser)
    bare = parser.add_argument_group("with an ONNX file")
    bare.add_argument("--board", help="as `enginery targets` lists it")
    bare.add_argument("--release", help="such as jetpack-6.2")
    bare.add_argument("--tensorrt", metavar="VERSION", help="such as 8.5, or rtx")
    bare.add_argument("--batch", metavar="N", help="the largest batch")
    bare.add_argument("--dla", metavar="CORE", help="the DLA core to build for")
    text = "an operator that one of your plugins implements; may be repeated"
    bare.add_argument("--plugin-op", action="append", metavar="TYPE", help=text)


def run(args: argparse.Namespace) -> int:
    if args.file and (args.file.suffix.lower() in (".yaml", ".yml") or args.file.is_dir()):
        args.config, args.file = [args.file, *(args.config or ())], None
    if args.file:
        return _bare(args)
    if args.board or args.release or args.tensorrt or args.batch or args.dla or args.plugin_op:
        cause = "Those options are for a bare ONNX file."
        raise EngineryError(cause, "Name the file, or set them in the config.")
    return check_config(request_of(args, until="PrepareTarget"))


def _bare(args: argparse.Namespace) -> int:
    from targets.check.report import check_graph  # imports ONNX, which a check of a config does without

    if args.config or args.model or args.target:
        raise EngineryError(
            "--config, --model and --target are not for a bare ONNX file.",
            "Leave the file out, or name its target with --release, --tensorrt or --board.",
        )
    if not (args.board or args.release or args.tensorrt):
        raise EngineryError("No target is named.", "Give --release jetpack-6.2, --tensorrt 8.5 or --board.")
    precisions = [name.lower() for name in as_names(args.precision)] or ["fp16" if args.dla else "fp32"]
    if not set(precisions) <= set(PRECISIONS):
        cause = f"--precision: '{','.join(precisions)}' is not known."
        raise EngineryError(cause, f"Choose {PRECISIONS_IN_WORDS}.")
    try:
        options = GraphOptions(dla=args.dla)
        batch = Span(max=args.batch) if args.batch else None
    except ValidationError as error:
        raise EngineryError("--batch and --dla take whole numbers.", "The batch is at least 1.") from error
    choice = PlatformChoice(board=args.board, release=args.release, tensorrt=args.tensorrt)
    if (platform := resolve_platform(choice)).builder == "nvdla":
        raise EngineryError(
            "NVDLA's compiler reads no ONNX file, so there is nothing to check this one against.",
            "For the DLA of a Xavier or an Orin, give that --board and --dla 0.",
        )
    check_file(args.file, "FILE")
    # A blocker names an operator with its domain, but the parser looks a plugin up without it.
    plugin_ops = [name.rpartition(".")[2] for name in as_names(args.plugin_op)]
    status = 0
    for precision in precisions:
        blockers = check_graph(args.file, platform, options, precision, batch, plugin_ops)
        status |= _show(blockers, args.file, platform, precision)
    return status


def _show(blockers: Sequence[Blocker], path: Path, platform: Platform, precision: str) -> int:
    for blocker in blockers:
        print(f"{blocker.severity}: {blocker}")
    errors = errors_among(blockers)
    machine = ", ".join(filter(None, (platform.board, platform.release)))
    where = f"{platform.title} ({machine})" if machine else platform.title
    count = f"{len(errors) or 'no'} blocker{'' if len(errors) == 1 else 's'}"
    print(f"{path.name}: {count} for {where} in {precision.upper()}.")
    if errors and not platform.too_old:
        print("That is the file as it is. `enginery build` repairs and lowers it, which may clear them.")
    if any("plugin_ops" in error.fix for error in errors):
        print("Here, `--plugin-op TYPE` declares an operator that a plugin of yours implements.")
    return 1 if errors else 0
