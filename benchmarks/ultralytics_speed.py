"""YOLO11n, cold, from .pt to an FP16 RTX engine in one line, beside Ultralytics' own export and a bare build.

python -m benchmarks.ultralytics_speed VISION_PYTHON CHECKPOINT [REPEATS]    # see ultralytics_models.py
"""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import BIN, measure, median

# RTX takes its precision from the graph, so the export is in float16 too.
EXPORT = """\
import os
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=os.getcwd())
from ultralytics import YOLO
YOLO("best.pt").export(format="onnx", half=True)
"""

BUILD = """\
import tensorrt_rtx as trt
logger = trt.Logger()
builder = trt.Builder(logger)
definition = builder.create_network()
parser = trt.OnnxParser(definition, logger)
assert parser.parse_from_file("best.onnx")
engine = builder.build_serialized_network(definition, builder.create_builder_config())
open("by-hand.engine", "wb").write(engine)
"""


def main(folder: Path, python: str, checkpoint: str, repeats: str = "3") -> None:
    shutil.copy(checkpoint, folder / "best.pt")
    commands = (
        [BIN / "enginery", "build", "best.pt", "--python", python, "--store", "store"],
        [python, "-c", EXPORT],
        [sys.executable, "-c", BUILD],
    )
    rounds = []
    for _ in range(int(repeats)):
        for made in ("store", "out"):
            shutil.rmtree(folder / made, ignore_errors=True)
        rounds.append([measure(command, folder) for command in commands])
    ours, export, build = (median(costs).seconds for costs in zip(*rounds, strict=True))
    print(f"by hand  {export + build:.1f} s: export {export:.1f} s, build {build:.1f} s")
    print(f"Enginery {ours:.1f} s  {ours / (export + build):.2f}× (target: at most 2×)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), *sys.argv[1:])
