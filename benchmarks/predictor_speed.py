"""The predictor's own work for a photo, beside Ultralytics' on the same model, for boxes and for masks.

python -m benchmarks.predictor_speed PHOTOS DETECTOR.onnx SEGMENTER.onnx [--count N]

The models are Ultralytics' exports at a fixed size, and $ENGINERY_VISION is an interpreter that has
Ultralytics. Both sides run there, turn by turn on one thread, from a decoded photo to arrays in its own
pixels. Their CPU time is counted, without the model's.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.processes import BIN, measure

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=200)
    args = parser.parse_args()
    for model in args.models:
        with tempfile.TemporaryDirectory() as temporary:
            build = [BIN / "enginery", "build", model.absolute(), "--precision", "fp32", "--store", "store"]
            measure(build, Path(temporary))
            (manifest,) = Path(temporary).glob("out/*/*/manifest.json")
            timing = [os.environ["ENGINERY_VISION"], "-m", "benchmarks.predictor_speed_child"]
            arguments = [manifest.parent, model, args.photos, str(args.count)]
            subprocess.run([*timing, *arguments], env=os.environ | _ONE_THREAD, check=True)


if __name__ == "__main__":
    main()
