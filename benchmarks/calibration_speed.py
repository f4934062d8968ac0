"""The time and memory of calibration, beside plain inference on the same images and beside other tools.

    python -m benchmarks.calibration_speed IMAGES FOLDER [--networks resnet18] [--cases calibrate build ...]

IMAGES is one folder of photos. Every case is a whole process, imports included. Plain inference and
`calibrate` take turns five times, and their medians count.
FOLDER keeps the downloaded networks.

calibrate    the Calibrate stage on every image, with none held out
cuda         the same with `calibration.device: cuda`, and how far its ranges are from the CPU's
memory       the same on ten times as many images
build        `enginery build` from an empty store: ONNX file to INT8 engine, with default settings
large_build  the same on ten times as many images
onnxruntime  ONNX Runtime's entropy calibrator
modelopt     NVIDIA ModelOpt's default INT8 quantisation, in the interpreter that --peer-python names
"""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.imagenet import NETWORKS, PREPROCESS, clean_graph
from converters.precision.statistics.tables import Statistics

PEERS = Path(__file__).with_name("calibration_peers.py")
ROUNDS = 5
CASES = ("calibrate", "cuda", "memory", "build", "large_build", "onnxruntime", "modelopt")
CALIBRATE = """
import sys
from pathlib import Path
from converters.precision.calibrate import calibrate
from converters.settings.precision import CalibrateSettings
clean, data, device, out = sys.argv[1:]
Path(out).mkdir(exist_ok=True)
settings = CalibrateSettings(calibration={"data": data, "device": device}, hold_out=False)
calibrate(Path(clean), settings, Path(out))
"""


def measure(*command: object) -> tuple[float, float]:
    """Seconds, and the largest resident memory in MiB."""
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode()[-3000:])
        return time.perf_counter() - started, usage.ru_maxrss / 1024


def tenfold(images: Path, scratch: Path) -> Path:
    """A byte after its end makes each copy a distinct sample."""
    (folder := scratch / "tenfold").mkdir(exist_ok=True)
    for file in images.iterdir():
        for copy in range(10):
            (folder / f"{copy}-{file.name}").write_bytes(file.read_bytes() + bytes([copy]))
    return folder


def command_for(case: str, clean: Path, options: argparse.Namespace, scratch: Path) -> list[object]:
    if case in ("calibrate", "cuda", "memory"):
        data = tenfold(options.images, scratch) if case == "memory" else options.images
        return [
            sys.executable,
            "-c",
            CALIBRATE,
            clean,
            data,
            "cuda" if case == "cuda" else "cpu",
            scratch / case,
        ]
    if case in ("build", "large_build"):
        images = options.images if case == "build" else tenfold(options.images, scratch)
        model = {
            "source": str(clean.resolve()),
            "preprocess": PREPROCESS.model_dump(),
            "calibration": {"data": str(images.resolve())},
            "precision": "int8",
        }
        config = scratch / "enginery.yaml"
        config.write_text(json.dumps({"models": {"net": model}, "targets": {"gpu": {"tensorrt": "rtx"}}}))
        enginery = Path(sys.executable).with_name("enginery")
        return [enginery, "build", "--config", config, "--out", scratch / "out", "--store", scratch / case]
    return [options.peer_python if case == "modelopt" else sys.executable, PEERS, case, clean, options.images]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=("calibrate", "memory", "build"))
    parser.add_argument("--peer-python", default=sys.executable)
    options = parser.parse_args()
    for network in options.networks:
        clean = clean_graph(network, options.folder)
        cases = ["plain", *(["plain-cuda"] if "cuda" in options.cases else []), *options.cases]
        with tempfile.TemporaryDirectory() as folder:
            scratch, costs = Path(folder), collections.defaultdict(list)
            for case in [*cases, *["plain", "calibrate"] * (ROUNDS - 1) * ("calibrate" in cases)]:
                costs[case].append(measure(*command_for(case, clean, options, scratch)))
            plain = statistics.median(seconds for seconds, _ in costs["plain"])
            for case, runs in costs.items():
                seconds, memory = map(statistics.median, zip(*runs, strict=True))
                ratio = seconds / plain
                print(f"{network} {case:12} {seconds:6.1f} s {ratio:5.2f}× {memory:6.0f} MiB", flush=True)
            if {"calibrate", "cuda"} <= set(cases):
                cpu, cuda = (Statistics.read(scratch / case).peaks for case in ("calibrate", "cuda"))
                apart = max(abs(cuda[name] / peak - 1) for name, peak in cpu.items())
                print(f"{network} peaks from CUDA are within {apart:.1e} of the CPU's")


if __name__ == "__main__":
    main()
