"""This module takes an ONNX file as it is, but for the inputs and outputs that the config asks for."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from converters.errors import EngineryError, Unsupported
from converters.evaluate.runtime import CannotRun, Session
from converters.families.ultralytics.metadata import read_metadata
from converters.findings import Check, Findings
from converters.frontends.ends import adapt_inputs, choose_outputs, find_outputs, refresh_shapes
from converters.frontends.frontend import Description
from converters.frontends.inputs import InputPlan, as_input, as_tensor, asked_inputs, plan_inputs
from converters.frontends.result import PARITY, check_parity, node_layers, write_export
from converters.graph.cutting import remove_unused_inputs, set_outputs
from converters.graph.files import describe
from converters.graph.interface import Tensor
from converters.graph.names import name_of
from converters.onnx.external import is_linked
from converters.onnx.frontend import external_data
from converters.onnx.reading import read_model
from converters.onnx.ssd.graph import OnnxSsd, may_be_ssd
from converters.predictor.runner import Arrays
from converters.progress import report
from converters.settings.shapes import InputSettings
from converters.settings.source import ExportSettings, Source
from converters.tensorflow.finishing import finish
from converters.tensorflow.planning import Planner
from converters.tensorflow.ssd.cut_points import not_repaired
from converters.tensorflow.wiring import short_name

_FOLDERS = re.compile(r"""(?<![^\s'"=])(?:[A-Za-z]:)?[/\\][^\s'"]+[/\\]""")
_RANDOM = re.compile(r"Random(Normal|Uniform)(Like)?|Multinomial|Bernoulli")


def export(settings: ExportSettings, out: Path, depfile: None = None) -> Findings:
    model = read_model(settings.source.file)
    _drop_paths(model)
    findings = Findings(facts={"opset": model.opset_imports.get(""), "producer": model.producer_name or ""})
    if not (settings.source.repair_ssd and may_be_ssd(model)):
        return _as_it_is(model, settings, findings, out)
    try:
        findings.extend(_as_repaired_ssd(model, settings, out))
        return findings
    except Unsupported as reason:
        declined = f"{not_repaired(reason)} If it is one, give its SavedModel or frozen graph."
    findings.warnings.append(declined)
    try:
        return _as_it_is(model, settings, findings, out)
    except EngineryError as error:
        raise EngineryError(f"{error.cause} {declined}", error.fix, error.findings) from error


def _input_names(model: ir.Model) -> list[str]:
    return [name_of(value) for value in model.graph.inputs]


def _drop_paths(model: ir.Model) -> None:
    """Exporters attach stack traces and data sets' paths, which a release would pass on."""
    common.ClearMetadataAndDocStringPass()(model)
    model.doc_string = model.doc_string and _FOLDERS.sub("", model.doc_string)
    model.metadata_props.update({key: _FOLDERS.sub("", text) for key, text in model.metadata_props.items()})


def _as_repaired_ssd(model: ir.Model, settings: ExportSettings, out: Path) -> Findings:
    """Raises `Unsupported`, having written and changed nothing, for a graph that is no such SSD."""
    given = {short_name(name): asked for name, asked in asked_inputs(settings, _input_names(model)).items()}
    report("measuring the SSD")
    graph = OnnxSsd(model, next((asked.shape for asked in given.values()), None))
    for output in settings.outputs or ():
        if short_name(output) not in graph.ssd.rules.roles.values():
            raise Unsupported(f"`outputs` names '{output}', which is not one of its four detection outputs")
    planner = Planner(settings.model_copy(update={"inputs": given}))
    return finish(*graph.convert(planner), planner, "onnx", out)


def _as_it_is(model: ir.Model, settings: ExportSettings, findings: Findings, out: Path) -> Findings:
    layers = node_layers(model)
    card, doubt = read_metadata(model)
    if card and card.shape:
        settings = _with_stated_size(settings, describe(model.graph.inputs[0]), card.shape)
    if doubt and not settings.outputs:
        findings.warnings.append(doubt)
    if settings.outputs:
        given = asked_inputs(settings, _input_names(model))
        own = sorted(name_of(value) for value in model.graph.outputs)
        choose_outputs(model, settings.outputs, layers)
        kept = {name: given[name] for name in _input_names(model) if name in given}
        settings = settings.model_copy(update={"inputs": kept})
        if card and sorted(name_of(value) for value in model.graph.outputs) != own:
            card = card.model_copy(update={"task": None, "detection": None, "outputs": ()})
    plan = plan_inputs([describe(value) for value in model.graph.inputs], settings)
    for value, spec in zip(model.graph.inputs, plan.native, strict=True):
        if value.shape is None and not spec.shape:
            raise EngineryError(
                f"The model does not state the shape of its input '{spec.name}'.",
                f"Give inputs.{spec.name}.shape, without the batch.",
            )
    refresh_shapes(model, plan.native)
    adapt_inputs(model, plan)
    graph = write_export(model, plan, "onnx", layers, out, card)
    if random := sorted(node.op_type for node in model.graph.all_nodes() if _RANDOM.fullmatch(node.op_type)):
        findings.checks.append(Check.not_run(PARITY, f"{random[0]} gives other numbers on every run"))
    elif runs := _source_runs(settings, plan, findings):
        check_parity(graph, runs, findings)
    return findings


def _with_stated_size(settings: ExportSettings, picture: Tensor, stated: Sequence[int]) -> ExportSettings:
    """The settings with the stated size for each open axis that they do not speak of."""
    asked = asked_inputs(settings, [picture.name]).get(picture.name, InputSettings())
    if asked.shape:
        return settings
    own = picture.shape[1:]
    shape = tuple(dim if dim in settings.axes else size for dim, size in zip(own, stated, strict=True))
    if shape == own:
        return settings
    return settings.model_copy(update={"inputs": {picture.name: asked.model_copy(update={"shape": shape})}})


def describe_source(source: Source) -> Description:
    """An SSD is described as it is once repaired."""
    model = read_model(source.file)
    if source.repair_ssd and may_be_ssd(model):
        with suppress(Unsupported):
            (image,), ends = OnnxSsd(model, None).ssd.repaired_ends()
            return Description([as_input(as_tensor(image))], list(map(as_tensor, ends)), normalises=True)
    inputs = [as_input(describe(value)) for value in model.graph.inputs]
    outputs = [describe(value) for value in model.graph.outputs]
    return Description(inputs, outputs, card=read_metadata(model).card)


def _source_runs(
    settings: ExportSettings, plan: InputPlan, findings: Findings
) -> list[tuple[Arrays, Arrays]]:
    """What the user's own file gives. If it gives nothing, records why."""
    path = settings.source.file
    runs = []
    try:
        session, tensors = _source_session(path, settings.outputs)
        for feeds in plan.probes():
            results = session.run(plan.to_native(feeds), list(tensors.values()))
            runs.append((feeds, {name: results[tensor] for name, tensor in tensors.items()}))
    except CannotRun as error:
        reason = error.cause.replace(str(path), path.name)
        if runs:  # a batch that is baked in behind a dynamic input, which cleanup may yet repair
            findings.warnings.append("The source runs at the smallest shapes, but not at the largest.")
        else:
            findings.checks.append(Check.not_run(PARITY, reason))
    return runs


def _source_session(path: Path, outputs: Sequence[str] | None) -> tuple[Session, dict[str, str]]:
    """The source, loaded, and its tensor for each of the export's outputs."""
    if not outputs:
        # ONNX Runtime refuses linked weights, so it gets a copy of such a model.
        session = Session(read_model(path) if any(map(is_linked, external_data(path))) else path)
        return session, {name: name for name in session.outputs}
    model = read_model(path)
    found = find_outputs(model, outputs, node_layers(model))
    set_outputs(model, found.values())
    remove_unused_inputs(model.graph)
    return Session(model), {name: name_of(value) for name, value in found.items()}
