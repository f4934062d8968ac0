"""This is the table of lowerings. A new one is a file in `operators/`, and a line here."""

from importlib import import_module

from targets.lowering.parser_bug import WORKED_AROUND, ParserBug
from targets.lowering.rewrite import REWRITES, Rewrite

# The first lowering that takes a node is used, so ONNX's general definitions come last.
_MODULES = (
    "targets.lowering.operators.bias",
    "targets.lowering.operators.activations",
    "targets.lowering.operators.normalization",
    "targets.lowering.operators.fused",
    "targets.lowering.operators.arithmetic",
    "targets.lowering.operators.gathers",
    "targets.lowering.operators.scatters",
    "targets.lowering.operators.accumulation",
    "targets.lowering.operators.bits",
    "targets.lowering.operators.ranking",
    "targets.lowering.operators.matrices",
    "targets.lowering.operators.fourier",
    "targets.lowering.operators.recurrent",
    "targets.lowering.operators.computed_inputs",
    "targets.lowering.operators.sampling",
    "targets.lowering.operators.regions",
    "targets.lowering.operators.einsum",
    "targets.lowering.operators.deconvolution",
    "targets.lowering.operators.padding",
    "targets.lowering.operators.windows",
    "targets.lowering.operators.pooling",
    "targets.lowering.operators.resize",
    "targets.lowering.operators.attributes",
    "targets.lowering.operators.parser_bugs",
    "targets.lowering.operators.definitions",
)

LOWERINGS: list[Rewrite] = [each for name in _MODULES for each in REWRITES[import_module(name).__name__]]
PARSER_BUGS: list[ParserBug] = sorted(WORKED_AROUND, key=lambda bug: bug.cause)
