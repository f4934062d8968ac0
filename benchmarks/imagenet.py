"""The two ImageNet classifiers that the precision benchmarks share, as clean graphs."""

import subprocess
import sys
from pathlib import Path

from converters.graph.files import load_graph, save_graph
from converters.graph.interface import BATCH, Input, Interface, Tensor
from converters.graph.shapes import infer_shapes
from converters.settings.preprocess import Preprocess
from converters.settings.shapes import Span

NETWORKS = ("resnet18", "resnet50")
PREPROCESS = Preprocess(
    resize="crop",
    crop_ratio=0.95,
    filter="bicubic",
    color="rgb",
    mean=(123.675, 116.28, 103.53),
    std=(58.395, 57.12, 57.375),
)
INTERFACE = Interface(
    framework="pytorch",
    inputs=(
        Input(
            name="image", dtype="float32", shape=(BATCH, 3, 224, 224), layout="nchw", preprocess=PREPROCESS
        ),
    ),
    outputs=(Tensor(name="logits", dtype="float32", shape=(BATCH, 1000)),),
    axes={BATCH: Span(min=1, opt=16, max=16)},
)


def clean_graph(network: str, folder: Path) -> Path:
    """Downloaded and exported once."""
    clean = folder / network / "clean.onnx"
    if not clean.exists():
        if not (folder / f"{network}.onnx").exists():
            subprocess.run([sys.executable, "-m", "benchmarks.resnets", folder, network], check=True)
        clean.parent.mkdir(parents=True, exist_ok=True)
        INTERFACE.write_beside(clean)
        save_graph(infer_shapes(load_graph(folder / f"{network}.onnx")), clean)
    return clean
