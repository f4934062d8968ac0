"""This is the table of bundles, with what each server demands of the config itself.

The settings read it, so it names each bundle's planner and imports none. A new bundle is a file with a
function from a `Deployment` to a `Bundle`, and a line here.
"""

from collections.abc import Collection
from typing import NamedTuple

from converters.errors import EngineryError
from targets.platform import Platform
from targets.settings.build import BuilderOptions


class Server(NamedTuple):
    title: str
    planner: str


SERVERS = {
    "deepstream": Server("DeepStream", "targets.bundles.deepstream.bundle:plan_deepstream"),
    "triton": Server("Triton", "targets.bundles.triton:plan_triton"),
    "ultralytics": Server("Ultralytics", "targets.bundles.ultralytics:plan_ultralytics"),
}


def require_loadable(bundles: Collection[str], platform: Platform, builder: BuilderOptions) -> None:
    for name in sorted(bundles):
        server, without = SERVERS[name].title, f"remove '{name}' from this target's bundles"
        if platform.builder == "nvdla":
            raise EngineryError(f"NVDLA gets no engine for {server} to serve.", f"To build it, {without}.")
        if platform.builder == "rtx" or (platform.version[:1] == (9,) and name != "ultralytics"):
            raise EngineryError(
                f"{server} cannot load a {platform.title} engine.",
                f"Give the target the server's own `release` or `tensorrt`, or {without}.",
            )
        if name == "deepstream" and platform.at_least("11") and not platform.deepstream:
            raise EngineryError(
                f"DeepStream cannot load a {platform.title} engine: up to 9.1 it runs on TensorRT 10.",
                f"Give the target a `release` that has DeepStream (see `enginery targets`), or {without}.",
            )
        if name == "ultralytics" and len(set(bundles)) > 1:
            raise EngineryError(
                "Ultralytics needs an engine with raw outputs, and the other bundles a decoded one.",
                "Give the 'ultralytics' bundle a target of its own.",
            )
        if name != "triton" and builder.version_compatible:
            raise EngineryError(
                f"{server} cannot load a version-compatible engine: it allows no host code in one.",
                f"Remove `version_compatible`, or {without}.",
            )
