"""What the ONNX front end calls for a graph that may be a converted SSD."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from converters.errors import Unsupported
from converters.findings import Findings
from converters.frontends.ends import adapt_inputs, refresh_shapes
from converters.frontends.inputs import known_name
from converters.frontends.result import write_export
from converters.graph.interface import BATCH, DETECTION_OUTPUTS, Input, Tensor
from converters.progress import report
from converters.settings.shapes import InputSettings
from converters.settings.source import ExportSettings
from converters.tensorflow.canonical import make_canonical
from converters.tensorflow.ssd.from_onnx.cutting import OnnxSsd
from converters.tensorflow.ssd.head import SsdFacts
from converters.tensorflow.ssd.reference import on_crowds, on_pictures
from converters.tensorflow.ssd.repair import finish_ssd, plan_pixels
from converters.tensorflow.wiring import short_name


def may_be_ssd(model: ir.Model) -> bool:
    """Other detectors have an NMS too, and their owners need not hear why they are not this kind."""
    named = any("num_detections" in (value.name or "") for value in model.graph.outputs)
    suppresses = any(node.op_type == "NonMaxSuppression" for node in model.graph.all_nodes())
    return suppresses and (named or model.producer_name == "tf2onnx")


def export_ssd(model: ir.Model, settings: ExportSettings, findings: Findings, out: Path) -> None:
    """Raises `Unsupported`, having written and changed nothing, for a graph that is no such SSD."""
    names = [value.name or "" for value in model.graph.inputs]
    given = {known_name(name, names, "inputs"): asked for name, asked in settings.inputs.items()}
    asked = given.get(names[0], InputSettings())
    report("measuring the SSD")
    found = OnnxSsd(model, asked.shape)
    ssd, name = found.ssd, short_name(names[0])
    roles = {own: role for role, own in ssd.rules.roles.items()}
    for output in settings.outputs or ():
        if short_name(output) not in roles:
            raise Unsupported(f"`outputs` names '{output}', which is not one of its four detection outputs")
    settings = settings.model_copy(update={"inputs": {name: asked}})
    plan = plan_pixels(name, (*ssd.resizer.size, ssd.specimen.channels), settings)
    nchw = Input(name=name, dtype="float32", shape=(BATCH, *ssd.input_shape), layout="nchw")

    backbone = found.backbone()
    common.RemoveUnusedNodesPass()(backbone)
    make_canonical(backbone, [name], list(ssd.backbone_outputs))
    refresh_shapes(backbone, [nchw])
    layers = {
        node.name or "": node.outputs[0].name or "" for node in backbone.graph if node.op_type != "Constant"
    }
    adapt_inputs(backbone, replace(plan, native=(nchw,)))
    runs = [
        (feeds, on_pictures(ssd, plan.to_native(feeds)[name], found.observe, [])) for feeds in plan.probes()
    ]
    facts = SsdFacts.model_validate(ssd.facts({}, list(found.outputs)))
    finish_ssd(backbone, facts, ssd.coder.anchors, on_crowds(ssd), runs, findings)
    write_export(backbone, plan, "onnx", layers, out)


def repaired_ends(model: ir.Model) -> tuple[tuple[Input, ...], tuple[Tensor, ...]]:
    ssd = OnnxSsd(model, None).ssd
    image = Input(name=ssd.specimen.name, dtype="float32", shape=("?", *ssd.input_shape), layout="nchw")
    shapes = zip(DETECTION_OUTPUTS, ssd.output_shapes, strict=True)
    return (image,), tuple(Tensor(name=name, dtype="float32", shape=("?", *shape)) for name, shape in shapes)
