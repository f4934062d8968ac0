"""Shows that a model over protobuf's limit of 2 GiB exports, cleans and builds with TensorRT-RTX.

python -m benchmarks.large_model      # needs about 20 GB in the temp folder
"""

import resource
import sys
import tempfile
from pathlib import Path

import pipelines

NETWORK = """
from torch import nn

def build():
    return nn.Sequential(*(part for _ in range(9) for part in (nn.Linear(8192, 8192), nn.ReLU())))
"""
CONFIG = """
models:
  large:
    source: {path: large.py, factory: build, random_weights: true}
    inputs: {x: {shape: [8192]}}
    batch: {min: 1, max: 2}
targets:
  desktop: {tensorrt: rtx}
"""


def main(folder: Path) -> int:
    (folder / "large.py").write_text(NETWORK)
    (folder / "enginery.yaml").write_text(CONFIG)
    out = folder / "out"
    (build,) = pipelines.build(
        pipelines.select(folder / "enginery.yaml", out=out, store=folder / "store")
    ).builds
    print(build.status, build.error or "")
    for stage in build.stages:
        print(f"{stage.task:16}{stage.seconds:8.1f} s")
    for file in sorted(out.rglob("*")):
        if file.suffix in (".onnx", ".data", ".engine"):
            print(f"{file.relative_to(out)!s:44}{file.stat().st_size / 2**30:6.2f} GiB")
    print(f"largest process: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.1f} GiB")
    return int(build.status != "built")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
