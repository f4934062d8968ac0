"""NVDLA's compiler reads this table of INT8 scales beside a Caffe network."""

from pathlib import Path

import onnx_ir as ir

from converters.errors import EngineryError
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.graph.operators import op
from converters.graph.shapes import infer_shapes
from converters.precision.formats.int8 import INT8
from converters.precision.formats.scales import scale_of
from converters.precision.record import Plan
from converters.precision.statistics.missing_ranges import measure_ranges
from converters.precision.structure import activations


def table_entry(limit: float) -> dict[str, float]:
    scale = float(scale_of(limit, INT8))
    return {"scale": scale, "min": -INT8.largest * scale, "max": INT8.largest * scale, "offset": 0}


def nvdla_table(
    plan: Plan, interface: Interface, exported: Path | None = None, data: Path | None = None
) -> dict[str, dict[str, float]]:
    """It has an entry for every input and every source layer. `interface` is the clean graph's.

    A Conv that cleanup fused with its BatchNorm has values of its own only in the `exported` graph, so it
    is measured there. Without that graph, it takes the range of the node that it was fused into.
    """
    if any(spec.preprocess and spec.preprocess.fold for spec in interface.inputs):
        raise EngineryError(
            "preprocess.fold changes the graph, but NVDLA's table also covers the layers of the source.",
            "Remove preprocess.fold for a model that goes to NVDLA.",
        )
    ranges = {spec.name: plan.ranges.get(spec.name, 0.0) for spec in interface.inputs}
    # A layer that gives a constant, such as PriorBox, has no range; the compiler still wants an entry.
    ranges |= {layer: plan.ranges.get(tensor, 0.0) for layer, tensor in interface.layers.items()}
    if exported:
        ranges |= _fused_layers(plan, interface, exported, data)
    return {name: table_entry(limit) for name, limit in ranges.items()}


def _fused_layers(plan: Plan, clean: Interface, exported: Path, data: Path | None) -> dict[str, float]:
    source, model = Interface.beside(exported), infer_shapes(load_graph(exported))
    last = {tensor: layer for layer, tensor in clean.layers.items()}
    live = activations(model.graph)

    def origin(layer: str) -> ir.Value | None:
        """A Dropout passes its bottom on, so nothing was fused where cleanup removed one."""
        value = live.get(source.layers.get(layer, ""))
        while value and (node := value.producer()) and op(node) in ("Identity", "Dropout"):
            value = node.inputs[0]
        return value

    fused = {
        layer: source.layers[layer]
        for layer, tensor in clean.layers.items()
        if source.layers.get(layer) in live and origin(layer) is not origin(last[tensor])
    }
    if data is None:
        scaled = {layer for layer, tensor in clean.layers.items() if tensor in plan.ranges} - set(fused)
        wanted = {spec.name: spec.name for spec in source.inputs} | source.layers
        scaled |= {spec.name for spec in clean.inputs if spec.name in plan.ranges}
        if lacking := [layer for layer, tensor in wanted.items() if tensor in live and layer not in scaled]:
            raise EngineryError(
                f"NVDLA needs a scale for every layer, but calibration.cache gives none for {len(lacking)}, "
                f"such as '{lacking[0]}'.",
                "Set calibration.data too, to measure them. A few images will do.",
            )
        return {}
    inputs = tuple(
        spec.model_copy(update={"preprocess": known.preprocess})
        for spec, known in zip(source.inputs, clean.inputs, strict=True)
    )
    preprocessed = source.model_copy(update={"inputs": inputs})
    ranges = measure_ranges(model, preprocessed, data, set(fused.values()), plan)
    return {layer: ranges[tensor] for layer, tensor in fused.items()}
