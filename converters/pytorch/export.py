"""This module exports a PyTorch network in a child process, and checks the graph against the network."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from converters.depfile.collect import Depfile
from converters.errors import EngineryError, first_few
from converters.families.card import ModelCard
from converters.families.family import Family
from converters.findings import Findings
from converters.frontends.ends import adapt_inputs, refresh_shapes
from converters.frontends.files import check_file
from converters.frontends.frontend import Description
from converters.frontends.inputs import InputPlan, as_input, as_tensor, plan_inputs
from converters.frontends.result import check_parity, write_export
from converters.frontends.sources import frontend_of
from converters.graph.cutting import remove_unused_inputs
from converters.graph.files import load_graph
from converters.graph.interface import BATCH, Tensor
from converters.isolation.call import call_isolated
from converters.predictor.runner import Arrays
from converters.progress import report
from converters.pytorch.companions import file_format
from converters.pytorch.detection.repair import finish_detector
from converters.pytorch.layers import module_layers
from converters.pytorch.messages import Conversion, Model, Plan
from converters.settings.shapes import InputSettings, Span
from converters.settings.source import ExportSettings, Source

_CHILD = "converters.pytorch.child"


def export(settings: ExportSettings, out: Path, depfile: Depfile | None) -> Findings:
    source = _for_child(settings.source)
    if source.format != "program":
        settings = _with_stated_shape(settings, source)
        source = source._replace(size=_picture_size(settings))
    plans = _plans(plan_inputs(_declared(settings, source), settings))
    try:
        return _export(settings, source, plans, out, depfile)
    except EngineryError as error:
        # A trace can also go wrong in silence, as it does through NumPy or `.data`.
        if not (error.findings and error.findings.facts["exporter"] == "trace" and source.exporter == "auto"):
            raise
        try:
            return _export(settings, source._replace(exporter="dynamo"), plans, out, depfile)
        except EngineryError:
            raise error from None


def describe_source(source: Source) -> Description:
    """Outputs are known only once the network has run, so none is given."""
    model = _for_child(source)
    stated = _described(source, model)
    if isinstance(stated, ModelCard):
        channels = stated.shape[0] if stated.shape else 3
        picture = Tensor(name=stated.input, dtype="float32", shape=(BATCH, channels, "?", "?"))
        return Description([as_input(picture)], (), card=stated)
    inputs = [as_input(tensor) for tensor in stated]
    return Description(inputs, (), states_inputs=model.format == "program")


def _call(
    function: str, model: Model, arguments: dict[str, Any], python: str | None, depfile: Depfile | None = None
) -> Any:
    try:
        return call_isolated(f"{_CHILD}:{function}", arguments, python, depfile)
    except EngineryError:
        if model.format == "family":  # the child misses PyTorch first, where it may lack the whole library
            library = (model.module or "").rpartition(".")[2]
            call_isolated("converters.frontends.extras:require_library", {"name": library}, python)
        raise


def _for_child(source: Source) -> Model:
    model = Model(format="factory", roots=[], **source.model_dump(mode="json", include=set(Model._fields)))
    if source.weights:
        check_file(source.weights, "source.weights")
    if isinstance(family := frontend_of(source.model_dump(mode="json")), Family):
        return model._replace(format="family", module=family.loader)
    if not (source.module or source.factory or source.file.suffix == ".py"):
        check_file(source.file)
        kind = file_format(source.file)
        if kind == "program" and source.weights:
            raise EngineryError(f"'{source.file.name}' holds its own weights.", "Remove source.weights.")
        only = {"program": "dynamo", "script": "trace"}.get(kind)
        return model._replace(format=kind, exporter=only or source.exporter)
    if not source.factory:
        raise EngineryError(
            "source.factory is missing.", "Name the function or class that makes the network."
        )
    if source.module and not source.path:
        return model
    check_file(source.file)
    if source.file.suffix != ".py":
        cause = f"With source.factory, source.path must be a Python file, not '{source.file.name}'."
        raise EngineryError(cause, "Weights go in source.weights.")
    module, roots = _import_plan(source.file, source.module)
    return model._replace(module=module, roots=roots)


def _with_stated_shape(settings: ExportSettings, source: Model) -> ExportSettings:
    """The settings with the shape that the model's card states, unless they give one."""
    unsized = [name for name, given in settings.inputs.items() if given.shape is None]
    if settings.inputs and not unsized:
        return settings
    stated = _described(settings.source, source) if len(settings.inputs) < 2 else []
    name = unsized[0] if unsized else stated.input if isinstance(stated, ModelCard) else stated[0].name
    if not (isinstance(stated, ModelCard) and stated.shape):
        raise EngineryError(
            f"A PyTorch network does not state the shape of its input '{name}'.",
            f"Give it without the batch, as in inputs: {{{name}: {{shape: [3, 224, 224]}}}}.",
        )
    given = settings.inputs.get(name, InputSettings())
    return settings.model_copy(update={"inputs": {name: given.model_copy(update={"shape": stated.shape})}})


def _picture_size(settings: ExportSettings) -> tuple[int, int] | None:
    match next(iter(settings.inputs.values())).shape:
        case (_, int(height), int(width)):
            return height, width
    return None


def _described(source: Source, model: Model) -> list[Tensor] | ModelCard:
    """The inputs, unless the model has a card."""
    said = _call("describe", model, {"source": model}, source.python)
    return ModelCard.model_validate(said) if isinstance(said, dict) else [as_tensor(each) for each in said]


def _declared(settings: ExportSettings, source: Model) -> list[Tensor]:
    """Only a program knows its inputs. For the other formats the config is all there is."""
    if source.format == "program" and isinstance(inputs := _described(settings.source, source), list):
        return inputs
    # The network runs in float32, so an input of another float type is cast on its way in.
    asked = {name: given.dtype or "float32" for name, given in settings.inputs.items()}
    own = {name: "float32" if dtype.startswith("float") else dtype for name, dtype in asked.items()}
    return [Tensor(name=name, dtype=dtype, shape=()) for name, dtype in own.items()]


def _plans(plan: InputPlan) -> list[InputPlan]:
    """A dynamic batch first. A network with a batch of one built in is exported so, for cleanup to repair."""
    if not any(BATCH in spec.shape for spec in plan.native):
        return [plan]
    return [plan.with_batch(1)] if plan.axes[BATCH].max == 1 else [plan, plan.with_batch(1)]


def _export(
    settings: ExportSettings, source: Model, plans: Sequence[InputPlan], out: Path, depfile: Depfile | None
) -> Findings:
    report("exporting from PyTorch")
    inputs = [spec.name for spec in plans[0].native]
    network = {"source": source, "inputs": inputs, "outputs": settings.outputs}

    def in_child(function: str, **arguments: Any) -> Any:
        return _call(function, source, network | arguments, settings.source.python, depfile)

    probes = [plan.probes() + _probes_between(plan) for plan in plans]
    offered = list(map(_plan_for_child, plans, probes))
    with tempfile.TemporaryDirectory(prefix="enginery-") as folder:
        conversion: Conversion = in_child("export", plans=offered, folder=Path(folder))
        if conversion.digests and not settings.source.random_weights:
            # It builds the network again from other seeds. Weights that were loaded come out the same.
            report("looking for random weights")
            feeds = offered[conversion.plan].feeds
            ends = [(feeds[run], results) for run, results in conversion.expected.items() if run < 2]
            _refuse_random_weights(source, in_child("random_tensors", runs=ends, digests=conversion.digests))
        model = load_graph(Path(conversion.graph))
        facts = {"exporter": conversion.exporter, "torch": conversion.torch, "opset": model.opset_imports[""]}
        findings = Findings(warnings=conversion.warnings, facts=facts | (conversion.facts or {}))
        layers = module_layers(model, conversion.modules, conversion.fed_by)
        _strip_metadata(model)
        if conversion.detector and conversion.reference:
            plan = finish_detector(
                model, conversion.detector, conversion.reference, plans[0], settings.outputs, findings
            )
        else:
            plan = _without_unused(plans[conversion.plan], model, findings)
        refresh_shapes(model, plan.native)
        adapt_inputs(model, plan)
        card = ModelCard.model_validate(conversion.card) if conversion.card else None
        graph = write_export(model, plan, "pytorch", layers, out, card)
        del model
    if conversion.detector:
        return findings
    fed = [{spec.name: given[spec.name] for spec in plan.engine} for given in probes[conversion.plan]]
    runs = [(fed[run], results) for run, results in conversion.expected.items()]
    runs += [(_cut(fed[1], plan, sizes), results) for sizes, results in conversion.cuts]
    named = ((given, dict(zip(conversion.outputs, results, strict=False))) for given, results in runs)
    check_parity(graph, named, findings)
    return findings


def _refuse_random_weights(source: Model, random: Sequence[str]) -> None:
    if random:
        listed = first_few(random, 4)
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


def _plan_for_child(plan: InputPlan, feeds: Sequence[Arrays]) -> Plan:
    # Both exporters take a size of one for a fixed size, so the example avoids it.
    sizes = {
        name: max(span.min if name == BATCH else span.opt, min(2, span.max))
        for name, span in plan.axes.items()
    }
    example = replace(plan, axes={name: Span(min=size, opt=size, max=size) for name, size in sizes.items()})
    *native, traced = (list(plan.to_native(each).values()) for each in [*feeds, example.probe("opt", seed=2)])
    varying = {name for name, span in plan.axes.items() if span.max > (1 if name == BATCH else span.min)}
    dynamic = [{at: str(dim) for at, dim in enumerate(spec.shape) if dim in varying} for spec in plan.native]
    used = sorted({axis for axes in dynamic for axis in axes.values()})
    spans = {axis: (plan.axes[axis].min, plan.axes[axis].max) for axis in used}
    return Plan(native, traced, dynamic, {axis: sizes[axis] for axis in used}, spans)


def _cut(largest: Arrays, plan: InputPlan, sizes: dict[str, int]) -> Arrays:
    cuts = {spec.name: tuple(slice(sizes.get(str(dim))) for dim in spec.shape) for spec in plan.engine}
    return {name: np.ascontiguousarray(largest[name][cut]) for name, cut in cuts.items()}


def _without_unused(plan: InputPlan, model: ir.Model, findings: Findings) -> InputPlan:
    remove_unused_inputs(model.graph)
    used = [value.name or "" for value in model.graph.inputs]
    for name in (spec.name for spec in plan.native if spec.name not in used):
        findings.warnings.append(f"No output depends on the input '{name}', so the graph does not take it.")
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


def _import_plan(path: Path, module: str | None = None) -> tuple[str, list[str]]:
    """The name to import a file by, and the folders to search, the first of which holds that name.

    The last is one level up: projects run from their root, so models/net.py may import its sibling utils/.
    """
    parts = [] if path.stem == "__init__" else [path.stem]
    root = path.parent
    while len(parts) <= module.count(".") if module else (root / "__init__.py").is_file():
        parts.insert(0, root.name)
        root = root.parent
    return ".".join(parts), [str(each) for each in dict.fromkeys([root, path.parent, root.parent])]
