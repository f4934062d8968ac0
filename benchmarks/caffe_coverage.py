"""How many of the corpus's Caffe networks convert correctly, beside caffe2onnx 2.0.1.

    python -m benchmarks.caffe_coverage CORPUS --caffe PYTHON --opencv PYTHON --caffe2onnx PYTHON

The three interpreters have BVLC Caffe, OpenCV 4, and caffe2onnx with onnx 1.10. A trained network is judged
by its recorded reference. A bare definition gets seeded weights, and is run in Caffe, or in OpenCV if it
needs a fork. Right means within 1e-4 of each output's largest value.
"""

import argparse
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from converters.caffe.definition import read_definition
from converters.caffe.pycaffe import as_detections
from converters.errors import EngineryError
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.graph.files import load_graph
from converters.heads.table import head_of
from converters.isolation.call import call_isolated
from converters.predictor.runner import Arrays
from tests.converters.caffe.networks import SOURCE, data, layer, write_network
from tests.converters.caffe.record import run_reference
from tests.converters.exports import export

PROTOTXT, WEIGHTS = SOURCE["path"], SOURCE["weights"]


def trained(corpus: Path, root: Path, only: list[str]) -> Iterator[tuple[Path, str, Arrays, Arrays]]:
    for source in sorted((corpus / "trained").iterdir()):
        if only and source.name not in only:
            continue
        folder = Path(shutil.copytree(source, root / source.name, copy_function=shutil.copyfile))
        folder.chmod(0o755)
        arrays = np.load(folder / "reference.npz")
        feeds, truth = (
            {k[len(side) :]: arrays[k] for k in arrays if k.startswith(side)} for side in ("in/", "out/")
        )
        yield folder, "recorded", feeds, truth


def defined(corpus: Path, root: Path, args: argparse.Namespace) -> Iterator[tuple[Path, str, Arrays, Arrays]]:
    for source in sorted((corpus / "definitions").glob("*.prototxt")):
        if args.only and source.stem not in args.only:
            continue
        # With seeded weights no score would pass a detector's own threshold.
        text = re.sub(r"confidence_threshold: \S+", "confidence_threshold: 0.05", source.read_text())
        folder = root / source.stem
        feeds = write_network(folder, text)
        if '"Data"' in text:
            feeds = {name: array[:2] for name, array in feeds.items()}
        np.savez(folder / "inputs.npz", **feeds)
        (folder / PROTOTXT).write_text(_for_the_judge(folder / PROTOTXT, feeds))
        for judge, python in (("caffe", args.caffe), ("opencv", args.opencv)):
            if not run_reference(python, judge, [folder], capture_output=True).returncode:
                break
        else:
            raise SystemExit(f"Neither Caffe nor OpenCV runs {source.name}.")
        (folder / PROTOTXT).write_text(text)
        truth = dict(np.load(folder / "outputs.npz"))
        if judge == "opencv":
            tops = {each.name: each.tops[0] for each in read_definition(folder / PROTOTXT).layers}
            truth = {tops[name]: array for name, array in truth.items()}
        yield folder, judge, feeds, truth


def _for_the_judge(prototxt: Path, feeds: Arrays) -> str:
    """Caffe has no database to read, and OpenCV's Axpy scales the wrong bottom: plain layers stand in."""
    definition = read_definition(prototxt)
    if not any(each.type in ("Data", "Axpy") for each in definition.layers):
        return prototxt.read_text()
    text = "".join(data(*array.shape, name=name) for name, array in feeds.items())
    for each in definition.layers:
        if each.type == "Axpy":
            (gate, x, y), top = each.bottoms, each.tops[0]
            text += layer("Flatten", "", gate, f"{top}_gate")
            text += layer("Scale", "scale_param { axis: 0 }", f"{x} {top}_gate", f"{top}_scaled")
            text += layer("Eltwise", "", f"{top}_scaled {y}", top)
        elif each.type not in ("Data", "Input", "SoftmaxWithLoss", "Accuracy"):
            text += f"layer {{ {each.body} }}\n"
    return text


def ours(folder: Path, feeds: Arrays, truth: Arrays) -> str:
    exported = export(folder, SOURCE)
    if head_of(exported.interface.output_names).selects:
        (rows,) = truth.values()
        truth = as_detections(rows, 1, int(exported.shapes["detection_scores"][1]))
    return verdict(truth, exported.run(feeds))


def theirs(folder: Path, feeds: Arrays, truth: Arrays, python: str) -> str:
    """It is given the benefit of the doubt on names, and on axes of size one."""
    graph = folder / "theirs.onnx"
    call_isolated(
        "converters.caffe.child:run_caffe2onnx",
        {"prototxt": folder / PROTOTXT, "weights": folder / WEIGHTS, "out": graph},
        python,
    )
    inputs = [value.name or "" for value in load_graph(graph).graph.inputs if not value.is_initializer()]
    results = Session(graph).run(dict(zip(inputs, feeds.values(), strict=False)))
    tops = {each.name: each.tops[0] for each in read_definition(folder / PROTOTXT).layers if each.tops}
    named = {
        name if name in truth else tops.get(name, name): array.squeeze() for name, array in results.items()
    }
    return verdict({name: array.squeeze() for name, array in truth.items()}, named)


def verdict(truth: Arrays, results: Arrays) -> str:
    check = compare("coverage", [(truth, results)])
    return (
        f"right, {check.figures['relative_error']:.0e}"
        if check.status == "passed"
        else f"WRONG: {check.detail}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    for name in ("--caffe", "--opencv", "--caffe2onnx"):
        parser.add_argument(name, required=True, metavar="PYTHON")
    parser.add_argument("--only", nargs="+", default=[], metavar="NETWORK")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as root:
        corpus = args.corpus / "caffe"
        for cases in (trained(corpus, Path(root), args.only), defined(corpus, Path(root), args)):
            for folder, judge, feeds, truth in cases:
                row = [folder.name, judge]
                for convert, extra in ((ours, ()), (theirs, (args.caffe2onnx,))):
                    try:
                        row.append(convert(folder, feeds, truth, *extra))
                    except EngineryError as error:
                        row.append("fails: " + re.sub(r"\s+", " ", error.cause)[:150])
                rows.append(row)
                shutil.rmtree(folder)
    print("\n| Network | Judge | Enginery | caffe2onnx |\n|---|---|---|---|")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    right = [sum(row[column].startswith("right") for row in rows) for column in (2, 3)]
    print(f"Enginery: {right[0]} of {len(rows)}. caffe2onnx: {right[1]} of {len(rows)}.")


if __name__ == "__main__":
    main()
