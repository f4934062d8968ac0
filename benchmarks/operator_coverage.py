"""How many of ONNX's standard operators build on TensorRT-RTX and pass the check for JetPack 6.2.

    python benchmarks/operator_coverage.py [--only DFT Det] [--cases 3] [--targets rtx jetpack-6.2]

It measures the Enginery that the interpreter has installed, so another checkout's interpreter measures that.

The cases are ONNX's own node tests, in the types that TensorRT has. Each goes through export, cleanup and
lowering. The lowered graph must give the test's results in ONNX Runtime, and RTX must build it. An operator
counts if all of its cases do, for every target. Inputs that a model would hold as settings or weights are
made constants, and a sequence or an optional is made and taken apart inside the graph.
"""

import argparse
import contextlib
import io
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from converters.cleanup.stage import clean_model
from converters.errors import EngineryError
from converters.export import export_model
from converters.settings.cleanup import CleanSettings
from converters.settings.source import ExportSettings
from targets.catalogue.lookup import resolve_platform
from targets.prepare import prepare_target
from targets.settings.graph import PlatformChoice, PrepareSettings

Arrays = dict[str, np.ndarray]

USUAL_TYPES = {"float32", "int32", "int64", "bool"}
SETTINGS = {
    *("axes", "axis", "shape", "size", "sizes", "scales", "roi", "pads", "starts", "ends", "steps", "split"),
    *("repeats", "K", "k", "depth", "values", "min", "max", "constant_value", "ratio", "training_mode"),
    *("image_shape", "block_shape", "output_shape", "dft_length", "frame_step", "frame_length", "window"),
    *(
        "position",
        "max_output_boxes_per_class",
        "iou_threshold",
        "score_threshold",
        "start",
        "limit",
        "delta",
    ),
    *("num_mel_bins", "sample_rate", "lower_edge_hertz", "upper_edge_hertz", "M", "cond"),
}
WEIGHTS = {"W", "w", "R", "P", "weight", "scale", "Scale", "bias", "slope", "input_mean", "input_var"}
WEIGHTS_IN_B = {"Conv", "ConvTranspose", "DeformConv", "GRU", "LSTM", "RNN", "MatMulInteger", "QLinearMatMul"}
RANDOM = ("Random", "Bernoulli", "Multinomial")
OWN_CASES = {
    "Cast": "i = Cast <to=6> (x)  y = Cast <to=1> (i)",
    "CastLike": "z = Constant <value_int=0> ()  i = CastLike(x, z)  y = CastLike(i, x)",
    "MaxRoiPool": """r = Constant <value=float[2,5] {0,0,0,2,3, 1,2,1,7,4}> ()
        y = MaxRoiPool <pooled_shape=[2,2]> (x, r)""",
    "Einsum": """t = Einsum <equation="...ij,...kj->...ik"> (x, x)
        y = Einsum <equation="...ii->...i"> (t)""",
    "ReduceLogSumExp": "y = ReduceLogSumExp(x)",
    "Multinomial": "f = Flatten(x)  i = Multinomial <sample_size=3> (f)  y = Cast <to=1> (i)",
    "Optional": "o = Optional(x)  y = OptionalGetElement(o)",
    **{f"Random{law}": f"r = Random{law} <shape=[6]> ()  y = Add(x, r)" for law in ("Normal", "Uniform")},
    **{f"Random{law}Like": f"r = Random{law}Like(x)  y = Add(x, r)" for law in ("Normal", "Uniform")},
    **dict.fromkeys(
        (
            "ConcatFromSequence",
            "SequenceAt",
            "SequenceConstruct",
            "SequenceEmpty",
            "SequenceErase",
            "SequenceInsert",
            "SequenceLength",
        ),
        """n = Neg(x)  z = Constant <value_int=0> ()  a = SequenceConstruct(x, n, x)  b = SequenceErase(a, z)
        first = SequenceAt(b, z)  e = SequenceEmpty()  f = SequenceInsert(e, first)  g = SequenceInsert(f, x)
        c = ConcatFromSequence <axis=1> (g)  l = SequenceLength(b)  k = Cast <to=1> (l)  y = Mul(c, k)""",
    ),
}
"""Graphs from `x` to `y`, for operators that ONNX does not test alone in usual types."""


class Case:
    """A graph of tensors alone, with feeds and the results that they must give."""

    def __init__(self, name: str, operator: str, model: onnx.ModelProto, feeds: Any, results: Any) -> None:
        self.name, self.operator, self.model = name, operator, onnx.ModelProto()
        self.model.CopyFrom(model)
        self.feeds: Arrays = {}
        self.results: Arrays = {}
        graph, fixed = self.model.graph, self._fixed_inputs()
        inputs, outputs, nodes = list(graph.input), list(graph.output), list(graph.node)
        for field in ("input", "output", "node"):
            graph.ClearField(field)
        for value, given in zip(inputs, feeds, strict=True):
            if value.name in fixed and not isinstance(given, list | None):
                graph.initializer.append(numpy_helper.from_array(_array(given), value.name))
            else:
                self._take(value.name, value.type, given)
        graph.node.extend(nodes)
        generates = not self.feeds
        for value, given in zip(outputs, results, strict=True):
            self._give(value.name, value.type, given, generates)

    def _fixed_inputs(self) -> set[str]:
        node = next(node for node in self.model.graph.node if node.op_type == self.operator)
        formal = [each.name for each in onnx.defs.get_schema(self.operator).inputs]
        has_b = self.operator in WEIGHTS_IN_B or self.operator.endswith("Normalization")
        fixed = SETTINGS | WEIGHTS | ({"B", "b"} if has_b else set())
        if self.operator in ("ConstantOfShape", "If"):
            return set(node.input) if self.operator != "If" else set()
        named = zip(node.input, formal, strict=False)
        return {name for name, role in named if role in fixed or role.endswith(("_scale", "_zero_point"))}

    def _node(self, kind: str, inputs: Sequence[str], output: str, **attributes: Any) -> None:
        self.model.graph.node.append(helper.make_node(kind, inputs, [output], **attributes))

    def _take(self, name: str, kind: onnx.TypeProto, given: Any) -> None:
        if kind.HasField("optional_type"):
            inner = kind.optional_type.elem_type
            if given is not None:
                self._take(f"{name}_held", inner, given)
            self._node("Optional", [] if given is None else [f"{name}_held"], name, type=inner)
        elif isinstance(given, list):
            for index, item in enumerate(given):
                self._take(f"{name}_{index}", onnx.TypeProto(), item)
            parts = [f"{name}_{index}" for index in range(len(given))]
            self._node("SequenceConstruct" if given else "SequenceEmpty", parts, name)
        else:
            self.feeds[f"{name}_fed"] = batch = _array(given)[None]
            self.model.graph.input.append(_described(f"{name}_fed", batch))
            self._on_first_axis("Squeeze", f"{name}_fed", name)

    def _give(self, name: str, kind: onnx.TypeProto, given: Any, generates: bool) -> None:
        if kind.HasField("optional_type"):
            self._node("OptionalGetElement", [name], f"{name}_held")
            self._give(f"{name}_held", kind.optional_type.elem_type, given, generates)
        elif isinstance(given, list):
            for index, item in enumerate(given):
                self._node(
                    "Constant", [], f"{name}_at{index}", value=numpy_helper.from_array(np.array(index))
                )
                self._node("SequenceAt", [name, f"{name}_at{index}"], f"{name}_{index}")
                self._give(f"{name}_{index}", onnx.TypeProto(), item, generates)
        elif generates or self.operator in (
            "Shape",
            "Size",
            "EyeLike",
            "SequenceLength",
            "OptionalHasElement",
        ):
            # Cleanup drops an output that no input's values affect.
            array = _array(given)
            self._take(f"{name}_offset", onnx.TypeProto(), np.zeros_like(array))
            self._node("Or" if array.dtype == bool else "Add", [name, f"{name}_offset"], f"{name}_sum")
            self._output(f"{name}_sum", array)
        else:
            self._output(name, _array(given))

    def _output(self, name: str, array: np.ndarray) -> None:
        self.results[f"{name}_given"] = array
        self.model.graph.output.append(_described(f"{name}_given", array[None]))
        self._on_first_axis("Unsqueeze", name, f"{name}_given")

    def _on_first_axis(self, kind: str, source: str, result: str) -> None:
        """A case has no batch, so it is given one of a single image."""
        if self.model.opset_import[0].version < 13:
            self._node(kind, [source], result, axes=[0])
        else:
            self._node("Constant", [], f"{result}_axes", value_ints=[0])
            self._node(kind, [source, f"{result}_axes"], result)

    @property
    def oddness(self) -> int:
        """0 for TensorRT's usual types; 1 with bytes, empty tensors, lists or opset 8's Scan; else 2."""
        held = [numpy_helper.to_array(each) for each in self.model.graph.initializer]
        ends = [*self.feeds.values(), *self.results.values()]
        types = {array.dtype.name for array in (*ends, *held)}
        is_special = any(word in self.name for word in ("_seq", "_opt", "float16", "scan_sum"))
        if types <= USUAL_TYPES and all(array.size for array in ends) and not is_special:
            return 0
        return 1 if types <= USUAL_TYPES | {"uint8"} else 2


def _array(given: Any) -> np.ndarray:
    return numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else np.asarray(given)


def _described(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    kind = (
        onnx.TensorProto.STRING if array.dtype.kind in "OU" else helper.np_dtype_to_tensor_dtype(array.dtype)
    )
    return helper.make_tensor_value_info(name, kind, array.shape)


def all_cases() -> dict[str, list[Case]]:
    """By operator, the cases in the plainest types that it is tested in. Training is left out."""
    from onnx.backend.test.case.node import collect_testcases

    schemas = (each for each in onnx.defs.get_all_schemas() if not each.domain)
    newest = {each.name: onnx.defs.get_schema(each.name) for each in schemas}
    found: dict[str, list[Case]] = {name: [] for name in sorted(newest) if not newest[name].deprecated}
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    for test in tests:
        if "expanded" in test.name or "training" in test.name or not test.model or not test.data_sets:
            continue
        nodes = test.model.graph.node
        if len(nodes) == 1 and not nodes[0].domain and nodes[0].op_type in found:
            found[nodes[0].op_type].append(Case(test.name, nodes[0].op_type, test.model, *test.data_sets[0]))
    picture = np.random.default_rng(0).normal(0, 3, (2, 3, 5, 6)).astype(np.float32)
    for name, nodes in OWN_CASES.items():
        header = '<ir_version: 8, opset_import: ["": 18]> g (float[2,3,5,6] x) => (float[] y)'
        model = onnx.parser.parse_model(f"{header} {{ {nodes} }}")
        found[name].append(Case(name, name, model, [picture], _run(model, {"x": picture}).values()))
    for name, cases in found.items():
        plainest = min((case.oddness for case in cases), default=0)
        found[name] = sorted((case for case in cases if case.oddness == plainest), key=lambda case: case.name)
    return found


def spread(cases: list[Case], count: int) -> list[Case]:
    return [cases[index] for index in sorted(set(np.linspace(0, len(cases) - 1, count).round().astype(int)))]


def _run(model: onnx.ModelProto, feeds: Arrays) -> Arrays:
    """In ONNX Runtime, or in ONNX's reference evaluator where that has no kernel."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    types = {
        each.name: helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
        for each in model.graph.input
    }
    fed = {name: feeds[name].astype(dtype) for name, dtype in types.items()}
    try:
        results = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, fed)
    except NoKernel:
        results = ReferenceEvaluator(model).run(None, fed)
    return dict(zip((each.name for each in model.graph.output), results, strict=True))


def difference(case: Case, lowered: Path) -> str:
    """Cleanup pads an output whose size depends on the data."""
    results = _run(onnx.load(lowered), case.feeds)
    for name, wanted in case.results.items():
        if name not in results:
            return f"output '{name}' is gone"
        actual = results[name]
        if f"{name}_count" in results:
            actual = actual.reshape(actual.shape[actual.ndim - wanted.ndim :])[
                tuple(map(slice, wanted.shape))
            ]
        if actual.size != wanted.size:
            return f"output '{name}' has the shape {actual.shape}, not {wanted.shape}"
        peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) if wanted.dtype.kind == "f" else 0
        is_close = np.allclose(actual.ravel(), wanted.ravel(), 0, 1e-4 * peak, equal_nan=True)
        if not is_close and not case.operator.startswith(RANDOM):
            return f"WRONG: output '{name}' differs from the reference"
    return ""


class Rtx:
    """TensorRT-RTX's builder, which needs no GPU."""

    def __init__(self) -> None:
        import tensorrt_rtx as trt

        class Log(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, text: str) -> None:
                if severity <= trt.ILogger.ERROR:
                    errors.append(text)

        errors: list[str] = []
        self.trt, self.log, self.errors = trt, Log(), errors
        self.builder = trt.Builder(self.log)

    def refusal(self, path: Path, feeds: Arrays) -> str:
        self.errors.clear()
        network = self.builder.create_network(0)
        parser = self.trt.OnnxParser(network, self.log)
        if not parser.parse_from_file(str(path)):
            return f"the parser refuses it: {parser.get_error(0).desc()}"
        config, profile = self.builder.create_builder_config(), self.builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            profile.set_shape(tensor.name, *[feeds[tensor.name].shape] * 3)
        config.add_optimization_profile(profile)
        built = self.builder.build_serialized_network(network, config)
        return "" if built is not None else f"the builder fails: {' '.join(self.errors[:1])}"


def failures(case: Case, targets: Sequence[str], rtx: Rtx | None) -> dict[str, str]:
    """Why the case fails, for each target where it does."""
    found = {}
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(name)
        onnx.save(case.model, folder / "case.onnx")
        try:
            export_model(ExportSettings(source=str(folder / "case.onnx")), folder)
            clean_model(folder / "exported.onnx", CleanSettings(), folder)
        except Exception as error:
            return dict.fromkeys(targets, _cause(error))
        for target in targets:
            (out := folder / target).mkdir()
            choice = PlatformChoice(**{"release" if target.startswith("jetpack") else "tensorrt": target})
            try:
                prepare_target(
                    folder / "clean.onnx", None, PrepareSettings(platform=resolve_platform(choice)), out
                )
                # Where the graph has a plugin, the reference beside it has that plugin's twin.
                twin = out / "reference.onnx"
                found[target] = difference(case, twin if twin.exists() else out / "model.onnx")
            except Exception as error:
                found[target] = _cause(error)
            if rtx and target == "rtx" and not found[target]:
                found[target] = rtx.refusal(out / "model.onnx", case.feeds)
    return {target: cause for target, cause in found.items() if cause}


def _cause(error: Exception) -> str:
    return error.cause if isinstance(error, EngineryError) else f"{type(error).__name__}: {error}"


def report(cases: dict[str, list[Case]], count: int, targets: Sequence[str], rtx: Rtx | None) -> None:
    passed: dict[str, int] = defaultdict(int)
    for operator, tests in cases.items():
        chosen = spread(tests, count) if tests else []
        failed = {case.name: causes for case in chosen if (causes := failures(case, targets, rtx))}
        if not tests:
            print(f"{operator}: ONNX has no test of it alone")
        for name, causes in failed.items():
            for cause in dict.fromkeys(causes.values()):
                where = ", ".join(target for target in causes if causes[target] == cause)
                print(f"{operator}: {name} ({where}): {' '.join(cause.split())[:260]}", flush=True)
        for target in targets:
            passed[target] += bool(tests) and not any(target in causes for causes in failed.values())
        passed["every target"] += bool(tests) and not failed
    print(f"Of {len(cases)} operators in ONNX {onnx.__version__}, with up to {count} cases each:")
    for target, number in passed.items():
        print(f"  {target}: {number}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="OPERATOR")
    parser.add_argument("--cases", type=int, default=3, help="the most for one operator, evenly spread")
    parser.add_argument("--targets", nargs="+", default=["rtx", "jetpack-6.2"], help="releases or versions")
    args = parser.parse_args()
    cases = all_cases()
    if unknown := set(args.only or ()) - set(cases):
        parser.error(f"ONNX has no {', '.join(sorted(unknown))}")
    chosen = {name: tests for name, tests in cases.items() if name in (args.only or cases)}
    report(chosen, args.cases, args.targets, Rtx() if "rtx" in args.targets else None)


if __name__ == "__main__":
    main()
