"""Counts how often `enginery check` and a real TensorRT builder disagree on whether a graph builds.

    python -m benchmarks.check_agreement FOLDER [--models MODELS]          # TensorRT-RTX; no GPU needed

    python -m benchmarks.check_agreement FOLDER --tensorrt 8.5.3 --write   # a classic release, in three steps
    python benchmarks/build_verdicts.py FOLDER FOLDER/verdicts.json --run --workers 10  # on its GPU
    python -m benchmarks.check_agreement FOLDER --tensorrt 8.5.3 --score

The graphs come in sets:

    rules         tests/targets/check/cases.py: written to sit on either side of each rule
    onnx-a/b      the node tests of the onnx package, dealt alternately
    lowered       tests/targets/lowering/cases.py, after lowering for the release
    onnx-lowered  those node tests that lowering changes, after it
    models        every .onnx file under --models; see corpus_graphs.py
"""

import argparse
import collections
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from converters.data.generated import probe
from converters.errors import EngineryError
from converters.evaluate.runtime import CannotRun, Session
from converters.graph.files import load_graph, save_graph
from converters.graph.interface import Interface
from converters.heads.nms.node import find_nms
from converters.settings.shapes import Span
from targets.catalogue.lookup import resolve_platform
from targets.check.blocker import errors_among
from targets.check.report import check_graph, check_traced
from targets.check.traced_graph import TracedGraph
from targets.lowering.lower import lower
from targets.lowering.proof import crowded_boxes
from targets.platform import Platform
from targets.prepare import prepare_target
from targets.settings.graph import GraphOptions, PlatformChoice, PrepareSettings
from targets.tracing.sizes import Sizes, is_dynamic
from tests.targets.check import cases
from tests.targets.graphs import saved
from tests.targets.lowering import cases as lowering

MOST_AN_OPERATOR = 8
LOWERED_BATCH = 2
RANDOM = ("Bernoulli", "Multinomial", "RandomNormalLike", "RandomUniformLike")
TOO_LARGE = ("rules.volume", "rules.loop_without_count_too_large")
TOLERANCE = 2e-3
MISSED_FAILURE, MISSED_WRONG, FALSE_ALARM = "missed failure", "missed wrong result", "false alarm"


def node_tests() -> Iterator[tuple[str, onnx.ModelProto, dict[str, np.ndarray]]]:
    """Every input but the first becomes a constant, as weights and shapes are in a real model."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        tests = sorted(collect_testcases(None), key=lambda test: test.name)
    by_operator = collections.defaultdict(list)
    for test in tests:
        if "expanded" not in test.name and all(
            isinstance(item, np.ndarray | np.generic) for item in test.data_sets[0][0]
        ):
            by_operator[test.model.graph.node[0].op_type].append(test)
    chosen = [test for group in by_operator.values() for test in group[:: -(-len(group) // MOST_AN_OPERATOR)]]
    for number, test in enumerate(chosen):
        graph = test.model.graph
        given = {
            value.name: np.asarray(array)
            for value, array in zip(graph.input, test.data_sets[0][0], strict=False)
        }
        graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in list(given.items())[1:]
        )
        del graph.input[1:]
        results = {
            value.name: array for value, array in zip(graph.output, test.data_sets[0][1], strict=False)
        }
        arrays = dict(list(given.items())[:1]) | {
            name: np.asarray(each, object if isinstance(each, list) else None)
            for name, each in results.items()
        }
        yield f"onnx-{'ab'[number % 2]}.{test.name.removeprefix('test_')}", test.model, arrays


def write_lowered(folder: Path, name: str, model: ir.Model, platform: Platform, nms: str = "auto") -> bool:
    """Writes what PrepareTarget gives the builder, and the clean graph's results for --run."""
    with tempfile.TemporaryDirectory() as temporary:
        out = Path(temporary)
        clean = saved(model, out / "clean.onnx", LOWERED_BATCH)
        try:
            prepare_target(
                clean, None, PrepareSettings(platform=platform, options=GraphOptions(nms=nms)), out
            )
        except EngineryError:
            return False
        shutil.copyfile(out / "model.onnx", folder / f"{name}.onnx")
        found = find_nms(model)
        feeds = crowded_boxes(found, LOWERED_BATCH) if found else probe(Interface.beside(clean), "max")
        np.savez_compressed(folder / f"{name}.npz", **feeds, **Session(clean).run(feeds))
    return True


def record_run(model: ir.Model, path: Path) -> None:
    """For --run, where the graph reads only floats and ONNX Runtime can run it."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    if any(value.dtype != ir.DataType.FLOAT for value in inputs) or path.stem.startswith(TOO_LARGE):
        return
    shapes, rng = Sizes.of_bare_graph(model, None).largest, np.random.default_rng(0)
    feeds = {value.name: rng.normal(size=shapes[value.name]).astype(np.float32) for value in inputs}
    with contextlib.suppress(CannotRun):
        np.savez_compressed(path, **feeds, **Session(model).run(feeds))


def lowered_node_test(proto: onnx.ModelProto, platform: Platform) -> onnx.ModelProto | None:
    """None unless lowering changes its nodes, and the check then passes it."""
    model = ir.from_proto(proto)
    if "" not in model.opset_imports:
        return None
    sizes = Sizes.of_bare_graph(model, None)
    try:
        lower(model, platform, sizes)
    except EngineryError:
        return None
    if errors_among(check_traced(TracedGraph(model, sizes, platform, GraphOptions(), "fp32"))):
        return None
    lowered = ir.to_proto(model)
    before, after = (
        [(node.op_type, list(node.input), list(node.attribute)) for node in each.graph.node]
        for each in (proto, lowered)
    )
    return lowered if after != before else None


def write(folder: Path, platform: Platform, models: Path | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    batches = {}
    for path in sorted(models.glob("*.onnx")) if models else ():
        shutil.copyfile(path, folder / f"models.{path.name}")
        batches[f"models.{path.stem}"] = 2
    for name, model in lowering.operators().items():
        if write_lowered(folder, f"lowered.{name}", model, platform):
            batches[f"lowered.{name}"] = LOWERED_BATCH
    for form in ("efficient", "batched", "plain"):
        for name, model in lowering.detectors().items():
            if write_lowered(folder, f"lowered.nms_{form}_{name}", model, platform, form):
                batches[f"lowered.nms_{form}_{name}"] = LOWERED_BATCH
    for name, model in cases.cases().items():
        save_graph(model, folder / f"rules.{name}.onnx")
        record_run(model, folder / f"rules.{name}.npz")
        batches[f"rules.{name}"] = cases.BATCH
    for name, proto, arrays in node_tests():
        graphs = {name: proto}
        if lowered := lowered_node_test(proto, platform):
            graphs["onnx-lowered." + name.partition(".")[2]] = lowered
        for each, graph in graphs.items():
            onnx.save(graph, folder / f"{each}.onnx")
            repeats = not any(node.op_type in RANDOM for node in proto.graph.node)
            if repeats and all(array.dtype.kind in "fiub" and array.size for array in arrays.values()):
                np.savez_compressed(folder / f"{each}.npz", **arrays)
            batches[each] = 1
    (folder / "cases.json").write_text(json.dumps(batches))


def first_error(graph: Path, platform: Platform, batch: int) -> str | None:
    dynamic = any(is_dynamic(value) for value in load_graph(graph).graph.inputs)
    try:
        blockers = check_graph(
            graph, platform, GraphOptions(), "fp32", Span(min=1, max=batch) if dynamic else None
        )
    except EngineryError as error:
        return error.cause
    return next((blocker.headline for blocker in errors_among(blockers)), None)


def outcome(verdict: dict, blocked: bool) -> str:
    """An engine that builds and computes something else counts with those that don't build."""
    if verdict["built"] is None:  # the builder may still refuse it, so this settles nothing
        return "only parsed"
    if verdict.get("crashed"):
        return "crashed the builder"
    if not verdict["built"]:
        return "refused by both" if blocked else MISSED_FAILURE
    difference = verdict.get("error", "not run")
    if difference == "not run":
        return FALSE_ALARM if blocked else "built, not run"
    if isinstance(difference, str) or difference > TOLERANCE:
        return "wrong and blocked" if blocked else MISSED_WRONG
    return FALSE_ALARM if blocked else "right"


def score(folder: Path, platform: Platform) -> None:
    verdicts = json.loads((folder / "verdicts.json").read_text())
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, batch in json.loads((folder / "cases.json").read_text()).items():
        verdict, error = verdicts.get(name), first_error(folder / f"{name}.onnx", platform, batch)
        result = outcome(verdict, bool(error)) if verdict else "no verdict"
        counts[name.split(".")[0]][result] += 1
        if result in (MISSED_FAILURE, MISSED_WRONG, FALSE_ALARM):
            print(f"{result}: {name}: {error or verdict.get('error') or verdict['log']}")
    for group, count in counts.items():
        print(
            f"{group:13} {count.total():4} graphs: "
            + ", ".join(f"{n} {what}" for what, n in sorted(count.items()))
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tensorrt", default="rtx")
    parser.add_argument("--models", type=Path)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--score", action="store_true")
    args = parser.parse_args()
    platform = resolve_platform(PlatformChoice(tensorrt=args.tensorrt))
    if not args.score:
        write(args.folder, platform, args.models)
    if not args.write and not args.score:
        job = Path(__file__).with_name("build_verdicts.py")
        command = [
            sys.executable,
            job,
            args.folder,
            args.folder / "verdicts.json",
            "--module",
            "tensorrt_rtx",
        ]
        subprocess.run(command, check=True)
    if not args.write:
        score(args.folder, platform)


if __name__ == "__main__":
    main()
