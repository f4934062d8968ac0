"""Masks, keypoints and angles go through NMS row for row with their boxes.

mask weights [N,A,M] ─ Gather ─ MatMul with the prototypes [N,M,h,w] ─ masks [N,K,h,w]
keypoints [N,A,P×3]  ─ Gather ─ keypoints [N,K,P,3]
angles [N,A,1]       ─ Gather ─ angles [N,K]
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.graph.shapes import fixed_sizes
from converters.heads.nms.overlap import as_column, as_row, flags
from converters.heads.nms.rules import Role
from converters.predictor.outputs import ANGLES, KEYPOINTS, MASKS

Further = Mapping[Role, ir.Value]

_OUTPUTS: dict[Role, str] = {"mask_weights": MASKS, "keypoints": KEYPOINTS, "angles": ANGLES}


def further_outputs(roles: Collection[Role]) -> dict[Role, str]:
    """The outputs that these inputs of NMS become."""
    return {role: _OUTPUTS[role] for role in roles if role in _OUTPUTS}


def row_shape(role: Role, further: Further) -> list[int | ir.SymbolicDim]:
    """What one detection has of the output."""
    if role == "mask_weights":
        return list(further["prototypes"].shape or ())[2:]
    return [(fixed_sizes(further[role])[2] or 0) // 3, 3] if role == "keypoints" else []


def rows_at(build: Builder, table: ir.Value, rows: ir.Value, width: int) -> ir.Value:
    """[N,K,width] of a table [N,A,width]."""
    index = build.op("Expand", as_column(build, rows), [1, 1, width])
    return build.op("GatherElements", table, index, axis=1)


def append_further(
    build: Builder, further: Further, rows: ir.Value, shown: ir.Value, count: int, spare: int = 0
) -> list[ir.Value]:
    """The outputs for `rows` [N,count], with zeros where not `shown` [N,count,1], and `spare` more."""
    results = []
    for role in further_outputs(further):
        picked = rows_at(build, further[role], rows, fixed_sizes(further[role])[2] or 0)
        picked = build.op("Where", shown, picked, 0.0)
        if spare:
            picked = build.op("Pad", picked, [0, 0, 0, 0, spare, 0])
        shape = [0, count + spare, *row_shape(role, further)]
        target: ir.Value | list[int] = [size for size in shape if isinstance(size, int)]
        if role == "mask_weights":
            prototypes = further["prototypes"]
            picked = build.op("MatMul", picked, build.op("Reshape", prototypes, [0, 0, -1]))
            if None in fixed_sizes(prototypes)[2:]:
                sides = build.op("Gather", build.op("Shape", prototypes), [2, 3])
                target = build.op("Concat", [0, count + spare], sides, axis=0)
        results.append(build.op("Reshape", picked, target))
    return results


def further_of(further: Mapping[Role, np.ndarray], rows: np.ndarray) -> dict[str, np.ndarray]:
    """The same in NumPy, for `rows` [N,K] in which -1 is no detection."""
    results = {}
    for role, name in further_outputs(further).items():
        picked = np.where(rows[..., None] < 0, 0, np.take_along_axis(further[role], rows[..., None], 1))
        if role == "mask_weights":
            results[name] = np.einsum("nkm,nmhw->nkhw", picked, further["prototypes"], optimize=True)
        else:
            results[name] = picked.reshape(*rows.shape, -1, 3) if role == "keypoints" else picked[..., 0]
    return results


def find_rows(build: Builder, boxes: ir.Value, scores: ir.Value, found: list[ir.Value]) -> ir.Value:
    """The rows [N,K] from which a plugin took the boxes, scores and classes that it `found`.

    The plugins give no index, but copy a box unchanged. Of the rows that have the very box, the one whose
    best score and class are nearest is taken. If none has it, as when a plugin rounds, the nearest box is.
    """

    def apart(kept: ir.Value, every: ir.Value) -> ir.Value:
        return build.op("Abs", build.op("Sub", as_column(build, kept), as_row(build, every)))

    ends = [apart(*(build.op("Gather", each, end, axis=2) for each in (found[0], boxes))) for end in range(4)]
    distance = build.op("Add", build.op("Add", *ends[:2]), build.op("Add", *ends[2:]))
    best, columns = (
        build.along("Squeeze", each, [2])
        for each in build.node("TopK", scores, [1], axis=2, outputs=2).outputs
    )
    other_class = flags(build, "Greater", apart(found[2], build.cast(columns, ir.DataType.FLOAT)), 0.5)
    unlike = build.op("Add", apart(found[1], best), other_class)
    cost = build.op("Where", build.op("Greater", distance, 0.0), build.op("Add", distance, 2.0), unlike)
    return build.op("ArgMin", cost, axis=2, keepdims=0)
