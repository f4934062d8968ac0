"""Times export plus cleanup of TensorFlow SSDs, beside tf2onnx plus onnxsim run by hand.

    python benchmarks/ssd_repair.py MODEL...

A model is a frozen graph or a SavedModel's folder. Both sides start fresh processes, so both pay for their
imports; only ours also checks its result.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from converters.predictor.outputs import DETECTION_OUTPUTS

TARGET = 0.5

_OURS = """
import sys
from pathlib import Path
from converters.export import export_model
from converters.settings.source import ExportSettings

model, exported, clean = map(Path, sys.argv[1:])
findings = export_model(ExportSettings.model_validate({"source": model, "batch": {"max": 4}}), exported)
assert "ssd" in findings.facts, findings.warnings

from converters.cleanup.stage import clean_model
from converters.settings.cleanup import CleanSettings

clean_model(exported / "exported.onnx", CleanSettings(), clean)
"""


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float


def cost_of(*commands: list[str | Path]) -> Cost:
    started, used = time.perf_counter(), sum(os.times()[:4])
    for command in commands:
        result = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(result.stderr[-2000:])
    return Cost(time.perf_counter() - started, sum(os.times()[:4]) - used)


def by_hand(model: Path, folder: Path) -> Cost:
    ends = ["--inputs", "image_tensor:0", "--outputs", ",".join(f"{name}:0" for name in DETECTION_OUTPUTS)]
    source: list[str | Path] = ["--saved-model", model] if model.is_dir() else ["--graphdef", model, *ends]
    return cost_of(
        ["-m", "tf2onnx.convert", *source, "--opset", "13", "--output", folder / "tf2onnx.onnx"],
        ["-m", "onnxsim", folder / "tf2onnx.onnx", folder / "onnxsim.onnx"],
    )


def ours(model: Path, folder: Path) -> Cost:
    stages = [Path(tempfile.mkdtemp(prefix=name, dir=folder)) for name in ("export-", "clean-")]
    return cost_of(["-c", _OURS, model, *stages])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for both sides' files")
    arguments = parser.parse_args()
    print("| Model | By hand, s | Enginery, s | Ratio | Ratio of CPU time |\n|---|---|---|---|---|")
    ratios = []
    with tempfile.TemporaryDirectory() as temporary:
        for model in (path.resolve() for path in arguments.models):
            folder = Path(arguments.keep or temporary, model.parent.name)
            folder.mkdir(parents=True, exist_ok=True)
            own, peer = ours(model, folder), by_hand(model, folder)
            ratios.append(own.wall / peer.wall)
            cells = f"{peer.wall:.1f} | {own.wall:.1f} | {ratios[-1]:.2f} | {own.cpu / peer.cpu:.2f}"
            print(f"| {model.parent.name} | {cells} |", flush=True)
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
