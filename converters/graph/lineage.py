"""This module carries the map from source layers to tensors through a rewrite."""

from collections.abc import Mapping
from itertools import chain

import onnx_ir as ir

from converters.graph.names import tensors_of
from converters.graph.operators import RESHAPES
from converters.graph.structure import breadth_first

_SAME_VALUES = RESHAPES - {"Transpose"} | {"Dropout"}


class Lineage:
    """A lineage records which tensors feed which. Take one before a rewrite, and `carry` layers after it."""

    def __init__(self, model: ir.Model) -> None:
        self._values = tensors_of(model)
        self._made_from: dict[str, list[str]] = {}
        self._feeds: dict[str, list[str]] = {}
        self._copies: set[str] = set()
        for node in model.graph:
            inputs = [value.name for value in node.inputs if value and value.name]
            outputs = [value.name for value in node.outputs if value.name]
            computed = [name for name in inputs if name not in model.graph.initializers]
            self._made_from |= dict.fromkeys(outputs, computed)
            for name in inputs:
                self._feeds.setdefault(name, []).extend(outputs)
            if node.op_type in _SAME_VALUES:
                self._copies.update(outputs)

    def carry(
        self, layers: Mapping[str, str], model: ir.Model, moved: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """Every layer, pointing at a tensor of the rewritten model.

        A tensor that kept its name, or was only renamed, is taken to hold the same values; `moved` says
        where others went. One that is gone was fused into the next that is left, or else was dead, and
        its layer points at the last one before it, or failing that at the input.
        """
        present = tensors_of(model)
        alive = set(present.values())
        homes = {name: value.name for name, value in self._values.items() if value in alive}
        homes |= {name: name for name in self._values if name in present} | dict(moved or {})

        def home(name: str) -> str:
            if name not in self._values:
                return name
            while name not in homes and name in self._copies and self._made_from[name]:
                name = self._made_from[name][0]
            later = breadth_first([name], lambda at: self._feeds.get(at, ()))
            earlier = breadth_first([name], lambda at: self._made_from.get(at, ()))
            nearest = next((at for at in chain(later, earlier) if at in homes), name)
            return homes.get(nearest) or next(iter(present))

        return {layer: home(tensor) for layer, tensor in layers.items()}
