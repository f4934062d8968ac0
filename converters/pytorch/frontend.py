"""Exports a PyTorch network in a child process, and checks the graph against what the network gave there."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from converters.depfile.collect import Depfile
from converters.errors import EngineryError
from converters.evaluate.runtime import Arrays
from converters.findings import Findings
from converters.frontends.ends import adapt_inputs, refresh_shapes
from converters.frontends.files import check_file
from converters.frontends.inputs import InputPlan, infer_layout, plan_inputs
from converters.frontends.result import check_parity, write_export
from converters.frontends.sources import runs_user_code
from converters.graph.files import load_graph
from converters.graph.interface import BATCH, Input, Tensor
from converters.isolation.call import call_isolated
from converters.progress import report
from converters.pytorch.formats import file_format
from converters.pytorch.layers import module_layers
from converters.settings.shapes import Span
from converters.settings.source import ExportSettings, Source


def export(settings: ExportSettings, out: Path) -> Findings:
    source = _for_child(settings.source)
    plans = _plans(plan_inputs(_declared(settings, source), settings))
    try:
        return _export(settings, source, plans, out)
    except EngineryError as error:
        # A trace can also go wrong in silence, as it does through NumPy or `.data`.
        if not (
            error.findings and error.findings.facts["exporter"] == "trace" and source["exporter"] == "auto"
        ):
            raise
        try:
            return _export(settings, source | {"exporter": "dynamo"}, plans, out)
        except EngineryError:
            raise error from None


def inspect(source: Source) -> tuple[tuple[Input, ...], tuple[Tensor, ...]]:
    """Outputs are known only once the network has run, so none is given."""
    tensors = _described(source, _for_child(source))
    return tuple(Input(**dict(each), layout=infer_layout(each.shape, each.dtype)) for each in tensors), ()


def states_inputs(source: Source) -> bool:
    """Whether `inspect` gives facts and not guesses."""
    return not source.factory and file_format(source.file) == "program"


def _for_child(source: Source) -> dict[str, Any]:
    request: dict[str, Any] = source.model_dump(mode="json") | {"roots": []}
    if source.weights:
        check_file(source.weights, "source.weights")
    if source.module or source.factory or source.file.suffix == ".py":
        if not source.factory:
            raise EngineryError(
                "source.factory is missing.", "Name the function or class that makes the network."
            )
        if source.path or not source.module:
            check_file(source.file)
            if source.file.suffix != ".py":
                raise EngineryError(
                    f"With source.factory, source.path must be a Python file, not '{source.file.name}'.",
                    "Weights go in source.weights.",
                )
            request["module"], request["roots"] = _import_plan(source.file, source.module)
        return request | {"format": "factory"}
    check_file(source.file)
    kind = file_format(source.file)
    if kind == "program" and source.weights:
        raise EngineryError(f"'{source.file.name}' holds its own weights.", "Remove source.weights.")
    only = {"program": "dynamo", "script": "trace"}.get(kind)
    return request | {"format": kind, "exporter": only or source.exporter}


def _described(source: Source, request: dict[str, Any]) -> list[Tensor]:
    answer = call_isolated("converters.pytorch.child:describe", {"source": request}, source.python)
    return [Tensor.model_validate(each) for each in answer["inputs"]]


def _declared(settings: ExportSettings, source: dict[str, Any]) -> list[Tensor]:
    """Only a program knows its inputs. For the other formats the config is all there is."""
    if source["format"] == "program":
        return _described(settings.source, source)
    unsized = [name for name, given in settings.inputs.items() if given.shape is None]
    if unsized or not settings.inputs:
        name = unsized[0] if unsized else _described(settings.source, source)[0].name
        raise EngineryError(
            f"A PyTorch network does not state the shape of its input '{name}'.",
            f"Give it without the batch, as in inputs: {{{name}: {{shape: [3, 224, 224]}}}}.",
        )
    return [
        Tensor(name=name, dtype=_own_dtype(given.dtype), shape=()) for name, given in settings.inputs.items()
    ]


def _own_dtype(asked: str | None) -> str:
    """The network runs in float32, so an input of another float type is cast on its way in."""
    return "float32" if asked is None or asked.startswith("float") else asked


def _plans(plan: InputPlan) -> list[InputPlan]:
    """A dynamic batch first. A network with a batch of one built in is exported so, for cleanup to repair."""
    if not any(BATCH in spec.shape for spec in plan.native):
        return [plan]
    return [plan.with_batch(1)] if plan.axes[BATCH].max == 1 else [plan, plan.with_batch(1)]


def _export(
    settings: ExportSettings, source: dict[str, Any], plans: Sequence[InputPlan], out: Path
) -> Findings:
    report("exporting from PyTorch")
    with tempfile.TemporaryDirectory(prefix="enginery-") as temporary:
        folder = Path(temporary)
        feeds = [plan.probes() + _probes_between(plan) for plan in plans]
        request = {
            "source": source,
            "inputs": [spec.name for spec in plans[0].native],
            "outputs": settings.outputs,
            "plans": [
                _plan_for_child(plan, feeds[index], folder / f"plan{index}")
                for index, plan in enumerate(plans)
            ],
            "folder": folder,
        }
        depfile = Depfile(source) if runs_user_code(source) else None
        answer = call_isolated("converters.pytorch.child:export", request, settings.source.python, depfile)
        findings = Findings(warnings=answer["warnings"])
        if depfile:
            findings.measurements["depfile"] = depfile.entries
        if answer["digests"] and not settings.source.random_weights:
            _refuse_random_weights(settings.source, request, answer, depfile)
        model = load_graph(Path(answer["graph"]))
        findings.facts = {
            "exporter": answer["exporter"],
            "torch": answer["torch"],
            "opset": model.opset_imports[""],
        }
        plan = _without_unused(plans[answer["plan"]], model, findings)
        layers = module_layers(model, answer["modules"], answer["fed_by"])
        _strip_metadata(model)
        refresh_shapes(model, plan.native)
        adapt_inputs(model, plan)
        graph = write_export(model, plan, "pytorch", layers, out)
        del model
        runs = [
            ({spec.name: given[spec.name] for spec in plan.engine}, _expected(folder, run, answer["outputs"]))
            for run, given in enumerate(feeds[answer["plan"]])
            if run in answer["runs"]
        ]
        runs += [
            (_cut(feeds[answer["plan"]][1], plan, sizes), _expected(folder, f"-cut{run}", answer["outputs"]))
            for run, sizes in enumerate(answer["cuts"])
        ]
    check_parity(graph, runs, findings)
    return findings


def _refuse_random_weights(
    source: Source, request: dict[str, Any], exported: dict[str, Any], depfile: Depfile | None
) -> None:
    """Builds the network again from other seeds. Weights that were loaded come out the same."""
    report("looking for random weights")
    runs = exported["runs"][:2]
    again = {key: request[key] for key in ("source", "inputs", "outputs", "folder")}
    again |= {"feeds": {run: request["plans"][exported["plan"]]["feeds"][run] for run in runs}}
    again |= {"digests": exported["digests"]}
    random = call_isolated("converters.pytorch.child:random_tensors", again, source.python, depfile)
    if random:
        listed = ", ".join(random[:4]) + (f" and {len(random) - 4} more" if len(random) > 4 else "")
        load = (
            "Register them as persistent buffers, so that they are saved with the weights"
            if source.weights
            else "Name the trained weights in source.weights, or let the factory load all of them"
        )
        raise EngineryError(
            f"The network from '{source.factory}' has random weights: {listed} change with the random seed, "
            "and so do its outputs.",
            f"{load}. For an untrained network, as for timing, set source.random_weights: true.",
        )


def _probes_between(plan: InputPlan) -> list[Arrays]:
    """torch.export keeps the example's side of `if height % 2` without a word."""
    return [plan.with_sizes(sizes).probe("min", seed) for seed, sizes in enumerate(plan.sides_between(), 3)]


def _plan_for_child(plan: InputPlan, feeds: Sequence[Arrays], folder: Path) -> dict[str, Any]:
    # Both exporters take a size of one for a fixed size, so the example avoids it.
    sizes = {
        name: max(span.min if name == BATCH else span.opt, min(2, span.max))
        for name, span in plan.axes.items()
    }
    example = replace(plan, axes={name: Span(min=size, opt=size, max=size) for name, size in sizes.items()})
    folder.mkdir()
    files = []
    for index, arrays in enumerate([*feeds, example.probe("opt", seed=2)]):
        files.append(folder / f"{index}.npz")
        np.savez(files[-1], *plan.to_native(arrays).values())
    varying = {
        name for name, span in plan.axes.items() if span.max > span.min or (name == BATCH and span.max > 1)
    }
    dynamic = [{at: dim for at, dim in enumerate(spec.shape) if dim in varying} for spec in plan.native]
    used = sorted({axis for axes in dynamic for axis in axes.values()})
    ranges = {
        "sizes": {axis: sizes[axis] for axis in used},
        "spans": {axis: (plan.axes[axis].min, plan.axes[axis].max) for axis in used},
    }
    return {"feeds": files[:-1], "example": files[-1], "dynamic": dynamic} | ranges


def _cut(largest: Arrays, plan: InputPlan, sizes: dict[str, int]) -> Arrays:
    cuts = {spec.name: tuple(slice(sizes.get(str(dim))) for dim in spec.shape) for spec in plan.engine}
    return {name: np.ascontiguousarray(largest[name][cut]) for name, cut in cuts.items()}


def _expected(folder: Path, run: int | str, names: Sequence[str]) -> Arrays:
    with np.load(folder / f"expected{run}.npz") as arrays:
        return {name: arrays[f"arr_{index}"] for index, name in enumerate(names)}


def _without_unused(plan: InputPlan, model: ir.Model, findings: Findings) -> InputPlan:
    model.graph.inputs[:] = [value for value in model.graph.inputs if value.uses() or value.is_graph_output()]
    used = [value.name or "" for value in model.graph.inputs]
    for spec in plan.native:
        if spec.name not in used:
            findings.warnings.append(
                f"No output depends on the input '{spec.name}', so the graph does not take it."
            )
    return plan.only(used)


def _strip_metadata(model: ir.Model) -> None:
    """The exporters attach stack traces, with the paths of the user's files."""
    common.ClearMetadataAndDocStringPass()(model)
    model.metadata_props.clear()
    for graph in model.graphs():
        results = [value for node in graph for value in node.outputs]
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            value.metadata_props.clear()
            value.doc_string = None


def _import_plan(path: Path, module: str | None = None) -> tuple[str, list[Path]]:
    """The name to import a file by, and the folders to search, the first of which holds that name.

    The last is one level up: projects run from their root, so models/net.py may import its sibling utils/.
    """
    parts = [] if path.stem == "__init__" else [path.stem]
    root = path.parent
    while len(parts) <= module.count(".") if module else (root / "__init__.py").is_file():
        parts.insert(0, root.name)
        root = root.parent
    return ".".join(parts), list(dict.fromkeys([root, path.parent, root.parent]))
