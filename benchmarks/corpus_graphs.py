"""Writes the graph that a release's builder would get for each trained model of the corpus.

python -m benchmarks.corpus_graphs CORPUS MODELS [--tensorrt 8.5.3]

MODELS is then what `check_agreement --models` takes. It gets the corpus's ONNX files as they are, too.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.processes import BIN


def sources(corpus: Path) -> dict[str, object]:
    found: dict[str, object] = {f"onnx_{path.stem}": str(path) for path in (corpus / "onnx").glob("*.onnx")}
    for folder in (corpus / "caffe/trained").iterdir():
        files = {"path": "deploy.prototxt", "weights": "weights.caffemodel"}
        found[f"caffe_{folder.name}"] = {key: str(folder / name) for key, name in files.items()}
    for pattern in ("*/*.pb", "*/*.hdf5", "*/saved_model"):
        for path in (corpus / "tensorflow").glob(pattern):
            found[f"tensorflow_{path.parent.name}"] = str(path)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--tensorrt", default="rtx")
    options = parser.parse_args()
    options.models.mkdir(parents=True, exist_ok=True)
    for path in (options.corpus / "onnx").glob("*.onnx"):
        shutil.copyfile(path, options.models / path.name)
    models = {
        name: {"source": source, "batch": {"min": 1, "max": 2}}
        for name, source in sorted(sources(options.corpus.resolve()).items())
    }
    config = {"models": models, "targets": {"gpu": {"tensorrt": options.tensorrt, "local": False}}}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "enginery.yaml").write_text(json.dumps(config))
        paths = ["--config", "enginery.yaml", "--out", "out", "--store", "store"]
        subprocess.run([BIN / "enginery", "build", *paths], cwd=folder, check=False)
        for graph in Path(folder).glob("out/*/*/kit/model.onnx"):
            shutil.copyfile(graph, options.models / f"{graph.parts[-4]}.onnx")


if __name__ == "__main__":
    main()
