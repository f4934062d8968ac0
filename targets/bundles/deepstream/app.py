"""This module writes the configs of `deepstream-app`: for a screen, for a file, and for neither."""

import math
import shlex

from targets.bundles.deepstream.keyfile import Group, key_file
from targets.bundles.deployment import Deployment
from targets.kit.specs import plugin_names

NVINFER = "config_infer.txt"

# An Orin Nano and most server GPUs have no video encoder, so `enc-type` chooses the software one.
_TO_FILE = {"type": 3, "container": 1, "codec": 1, "enc-type": 1, "bitrate": 4_000_000}
_SINKS: dict[str, Group] = {
    "app.txt": {"type": 1, "sync": 0},
    "app_screen.txt": {"type": 2, "sync": 1},
    "app_file.txt": {**_TO_FILE, "sync": 0, "output-file": "output.mp4"},
}


def app_configs(deployment: Deployment, has_own_parser: bool) -> dict[str, bytes]:
    """Each one's first line is the command that runs it."""
    start = "make -C parser && " * has_own_parser + _preload(deployment)
    groups = _groups(deployment)
    if has_own_parser:
        groups["osd"]["display-mask"] = 1
    return {
        name: key_file(
            [f"In this folder, run: {start}deepstream-app -c {name}"],
            groups | {"sink0": {"enable": 1} | sink},
        )
        for name, sink in _SINKS.items()
    }


def _preload(deployment: Deployment) -> str:
    """nvinfer loads one library, which is the parser's."""
    builder = deployment.settings.builder
    libraries = [*builder.plugins, *plugin_names(builder)]
    return f"LD_PRELOAD={shlex.quote(':'.join(libraries))} " if libraries else ""


def _groups(deployment: Deployment) -> dict[str, Group]:
    """As many copies of one video as the engine's batch, tiled."""
    batch = deployment.interface.batch.max
    columns = math.ceil(math.sqrt(batch))
    frame: Group = {"width": 1280, "height": 720}
    return {
        "application": {"enable-perf-measurement": 1, "perf-measurement-interval-sec": 5},
        "source0": {
            "enable": 1,
            "type": 3,
            "uri": deployment.nvinfer.source.replace("%", "%%"),  # a printf format
            "num-sources": batch,
        },
        "streammux": {"batch-size": batch, "batched-push-timeout": 40000} | frame,
        "primary-gie": {"enable": 1, "gie-unique-id": 1, "config-file": NVINFER},
        "tiled-display": {"enable": 1, "rows": math.ceil(batch / columns), "columns": columns} | frame,
        "osd": {"enable": 1, "border-width": 2, "text-size": 12, "text-color": (1, 1, 1, 1), "font": "Serif"},
    }
