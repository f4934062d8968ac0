"""`enginery check FILE.onnx`: what would stop a TensorRT from building the file as it is."""

from collections.abc import Collection
from pathlib import Path

from converters.errors import EngineryError
from converters.frontends import files
from converters.settings.shapes import Span
from targets.check.blocker import errors_among
from targets.platform import Platform
from targets.settings.graph import GraphOptions


def check_file(
    path: Path,
    platform: Platform,
    options: GraphOptions,
    precision: str,
    batch: Span | None = None,
    plugin_ops: Collection[str] = (),
) -> int:
    from targets.check.report import check_graph  # imports ONNX, which the other commands do without

    if platform.builder == "nvdla":
        raise EngineryError(
            "NVDLA's compiler reads no ONNX file, so there is nothing to check this one against.",
            "For the DLA of a Xavier or an Orin, give that --board and --dla 0.",
        )
    files.check_file(path, "FILE")
    blockers = check_graph(path, platform, options, precision, batch, plugin_ops)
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
