"""This module makes each tensor name stand for the same values after onnxsim as before.

    before:  Conv ─ c ─ BatchNormalization ─ b ─ Relu
    onnxsim: Conv ─ c ─ Relu                             `c` now holds b's values
    after:   Conv ─ b ─ Relu

A scale that is matched by name, from a user's calibration cache or for a source layer, would be wrong.
"""

import onnx_ir as ir

from converters.graph.names import tensors_of
from converters.graph.operators import CONVOLUTIONS, op
from converters.graph.structure import input_dependent

_ABSORBED = {"BatchNormalization", "Add", "Mul"}
_MAY_DO_NOTHING = {"Identity", "Dropout", "Cast", "Reshape", "Expand", "Sub", "Div"}
_MAY_DO_NOTHING |= {"Pad", "Transpose", "Concat"}
_MERGED_INTO_READER = {"Pad", "Transpose", "Concat", "Slice"}


def settle_names(before: ir.Model, after: ir.Model) -> dict[str, str]:
    """Renames fused tensors in `after`. Returns where the values of tensors that are gone can be found."""
    old, new = tensors_of(before), tensors_of(after)
    computed = input_dependent(before.graph)
    for node in after.graph:
        result = node.outputs[0]
        if node.op_type in CONVOLUTIONS and result.name in old and not result.is_graph_output():
            result.name = _last_absorbed(old[result.name], new, computed).name

    moved = {}
    for name, value in new.items():
        reader, former = value.producer(), old[name].producer() if name in old else None
        if not (reader and former) or reader.op_type != former.op_type:
            continue
        if len(reader.inputs) != len(former.inputs):
            continue
        for was, now in zip(former.inputs, reader.inputs, strict=True):
            maker = was.producer() if was else None
            if was and now and maker and was.name not in new and maker.op_type not in _MERGED_INTO_READER:
                moved[was.name or ""] = now.name or ""
    return moved


def can_absorb(result: ir.Value, computed: set[ir.Value]) -> bool:
    """Whether onnxsim might fuse what follows into the weights of the node that gives this result."""
    return op(result.producer()) in CONVOLUTIONS and _last_absorbed(result, {}, computed) is not result


def _last_absorbed(value: ir.Value, left: dict[str, ir.Value], computed: set[ir.Value]) -> ir.Value:
    last = value
    while len(readers := [node for node in value.consumers() if node.outputs[0] in computed]) == 1:
        reader, result = readers[0], readers[0].outputs[0]
        by_constant = not any(other in computed for other in reader.inputs if other is not value)
        if result.name in left or not by_constant or reader.op_type not in _ABSORBED | _MAY_DO_NOTHING:
            break
        value, last = result, result if reader.op_type in _ABSORBED else last
    return last
