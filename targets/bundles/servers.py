"""What a server demands of the config itself, which is known before any work."""

from collections.abc import Collection

from converters.errors import EngineryError
from converters.settings.preprocess import Preprocess
from targets.platform import Platform, numbers
from targets.settings.build import BuilderOptions

_TITLES = {"deepstream": "DeepStream", "triton": "Triton"}
_DEEPSTREAM_SINCE = (("10.9", "8.0"), ("10.0", "7.1"), ("8.0", "6.0"), ("7.2", "5.1"))


def deepstream_release(platform: Platform) -> tuple[int, ...]:
    """The target's own or, if it names only a TensorRT, the oldest that may come with that."""
    fitting = (release for tensorrt, release in _DEEPSTREAM_SINCE if platform.at_least(tensorrt))
    return (*numbers(platform.deepstream or next(fitting, "5.0")), 0)[:2]


def as_nvinfer_pads(preprocess: Preprocess | None) -> Preprocess | None:
    """Black bars unless the config chose others, so that what is calibrated and measured is what is fed."""
    if preprocess and preprocess.resize == "letterbox" and "pad" not in preprocess.model_fields_set:
        return preprocess.model_copy(update={"pad": 0})
    return preprocess


def require_loadable(bundles: Collection[str], platform: Platform, builder: BuilderOptions) -> None:
    for name in sorted(bundles):
        server, without = _TITLES[name], f"remove '{name}' from this target's bundles"
        if platform.builder == "nvdla":
            raise EngineryError(f"NVDLA gets no engine for {server} to serve.", f"To build it, {without}.")
        if platform.builder == "rtx" or platform.version[:1] == (9,):
            raise EngineryError(
                f"{server} cannot load a {platform.title} engine.",
                f"Give the target the server's own `release` or `tensorrt`, or {without}.",
            )
        if name == "deepstream" and platform.at_least("11") and not platform.deepstream:
            raise EngineryError(
                f"DeepStream cannot load a {platform.title} engine: up to 9.1 it runs on TensorRT 10.",
                f"Give the target a `release` that has DeepStream (see `enginery targets`), or {without}.",
            )
        if name == "deepstream" and builder.version_compatible:
            raise EngineryError(
                "DeepStream cannot load a version-compatible engine: nvinfer allows no host code in one.",
                f"Remove `version_compatible`, or {without}.",
            )
