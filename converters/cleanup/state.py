"""A model on its way through cleanup, with the recorded results that every rewrite must reproduce."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from converters.cleanup.runs import Run, sample_feeds, together
from converters.evaluate.compare import TOLERANCE, compare
from converters.evaluate.runtime import Arrays, CannotRun, Session
from converters.findings import Check, Findings, Repair
from converters.graph.cutting import prune
from converters.graph.files import describe
from converters.graph.interface import BATCH, Interface
from converters.graph.lineage import Lineage
from converters.graph.shapes import Dims, infer_shapes, static_shape
from converters.graph.structure import ragged
from converters.progress import report
from converters.settings.cleanup import CleanSettings

_HALF_TOLERANCE = 1e-2
_RANDOM = {
    "RandomNormal",
    "RandomUniform",
    "RandomNormalLike",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
}
_MOST_NODES_LISTED = 50


def _same(arrays: Arrays) -> Arrays:
    return arrays


@dataclass(frozen=True)
class Change:
    """What a pass did. If it changed the graph's ends, it says how old feeds and results translate."""

    detail: str
    nodes: Sequence[ir.Node] = ()
    feeds: Callable[[Arrays], Arrays] = _same
    outputs: Callable[[Arrays], Arrays] = _same
    moved: Mapping[str, str] = field(default_factory=dict)
    """Tensors whose values now go by another name."""


@dataclass
class Work:
    model: ir.Model
    interface: Interface
    settings: CleanSettings
    batch_axes: dict[str, int]
    """The inputs that differ from image to image, and where they have the batch."""
    findings: Findings = field(default_factory=Findings)
    runs: list[Run] = field(default_factory=list)
    """What the graph gives: one image a run, unless its batch is fixed at more."""
    unchecked: str = ""
    """Why there are no runs."""
    batchable: bool = False
    """Whether the graph is taken to keep images apart, so that checks also run a batch of two."""
    uint8_pixels: Collection[str] = ()
    """The float inputs that `preprocess.fold` is to turn into uint8."""
    unpadded: str = ""
    """Why the sizes that depend on the image were not made fixed."""
    scenes: list[Run] | None = None
    """Once they are: runs of the graph's last part in which something is selected."""
    _loaded: Session | None = None

    def fork(self) -> "Work":
        """A copy to try a rewrite on. The weights are shared."""
        return replace(self, model=self.model.clone(), findings=copy.deepcopy(self.findings), _loaded=None)

    def record(self) -> None:
        """Takes what the graph computes now as the truth."""
        self.runs, self.unchecked = [], ""
        nodes = ir.traversal.RecursiveGraphIterator(self.model.graph)
        if drawn := next((node for node in nodes if node.op_type in _RANDOM), None):
            self.unchecked = f"{self.cite(drawn)} draws random numbers"
            return
        try:
            session = self.session()
            self.runs = [
                Run(feeds, session.run(feeds)) for feeds in sample_feeds(self.interface, self.batch_axes)
            ]
        except CannotRun as error:
            self.unchecked = error.cause

    def apply(self, name: str, rewrite: "Pass") -> bool:
        """Runs a pass. If it changed anything, lists the repair and checks the result."""
        lineage = Lineage(self.model)
        change = rewrite(self)
        if change is None:
            return False
        self._loaded = None
        report(f"checking {name}")
        nodes = tuple(dict.fromkeys(node.name or "" for node in change.nodes))[:_MOST_NODES_LISTED]
        self.findings.repairs.append(Repair(name=name, detail=change.detail, nodes=nodes))
        prune(self.model)
        self.refresh(layers=lineage.carry(self.interface.layers, self.model, change.moved))
        self.runs = [Run(change.feeds(run.feeds), change.outputs(run.outputs)) for run in self.runs]
        self.findings.require(
            self.check(name),
            "The repair changed what the model computes, so nothing was written. Name earlier tensors in "
            "`outputs` to find the first that differs, and report the model to Enginery's maintainers.",
        )
        return True

    def refresh(self, **changes: object) -> None:
        """Brings the interface's inputs up to date with the graph's."""
        known = {spec.name: spec for spec in self.interface.inputs}
        tensors = map(describe, self.model.graph.inputs)
        inputs = tuple(known[tensor.name].model_copy(update=dict(tensor)) for tensor in tensors)
        self.interface = self.interface.model_copy(update={"inputs": inputs} | changes)

    def check(self, name: str) -> Check:
        """Compares the graph with the runs. If it passes, its own results are the truth from now on."""
        if not self.runs:
            reason = self.unchecked
            self.record()  # the pass may have removed the obstacle
            return Check.not_run(name, reason)
        trials = self.trials()
        try:
            session = self.session()
            results = [session.run(run.feeds) for run in trials]
        except CannotRun as error:
            return Check(name=name, status="failed", detail=error.cause)
        check = compare(name, zip((run.outputs for run in trials), results, strict=True), self.tolerance)
        if check.status != "failed":
            self.runs = [Run(run.feeds, result) for run, result in zip(self.runs, results, strict=False)]
        return check

    def trials(self) -> list[Run]:
        return (
            [*self.runs, together(self.runs, self.interface, 2)]
            if self.batchable and self.runs
            else self.runs
        )

    def session(self) -> Session:
        """The graph as the last pass left it, loaded once."""
        # The optimiser takes longer than it saves on a few images, and changes a Q/DQ graph's numbers.
        self._loaded = self._loaded or Session(self.model, optimize=False)
        return self._loaded

    def observe(self, values: Sequence[ir.Value], feeds: Iterable[Arrays]) -> list[Arrays]:
        """What these tensors of the main graph hold, for each set of feeds."""
        graph = self.model.graph
        outputs = list(graph.outputs)
        graph.outputs.extend(value for value in dict.fromkeys(values) if not value.is_graph_output())
        try:
            session = Session(self.model, optimize=False)
        finally:
            graph.outputs[:] = outputs
        names = list(dict.fromkeys(value.name or "" for value in values))
        return [session.run(one, names) for one in feeds]

    def shapes(self, values: Sequence[ir.Value]) -> dict[ir.Value, Dims]:
        """The shapes that never vary, inferred or else measured. Other tensors are left out."""
        if any(static_shape(value) is None for value in values):
            infer_shapes(self.model)
        known = {value: shape for value in values if (shape := static_shape(value)) is not None}
        varying = ragged(self.model.graph)
        unknown = [value for value in values if value not in known and value not in varying and value.name]
        if unknown and self.runs:
            seen = self.observe(unknown, (run.feeds for run in self.trials()))
            for value in unknown:
                sizes = {getattr(arrays[value.name or ""], "shape", None) for arrays in seen}
                if len(sizes) == 1 and (shape := sizes.pop()) is not None:
                    known[value], value.shape = shape, ir.Shape(shape)
        return known

    def cite(self, node: ir.Node) -> str:
        """A node as messages name it: with its source layer, where that has another name."""
        names = {value.name for value in node.outputs}
        layers = [layer for layer, tensor in self.interface.layers.items() if tensor in names]
        source = f" (layer '{layers[0]}')" if layers and node.name not in layers else ""
        return f"{node.op_type} node '{node.name}'{source}"

    @property
    def tolerance(self) -> float:
        half = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
        graph = self.model.graph
        halves = any(value.dtype in half for value in (*graph.inputs, *graph.initializers.values()))
        return _HALF_TOLERANCE if halves else TOLERANCE

    @property
    def fixed_batch(self) -> int | None:
        sizes = (
            spec.shape[self.batch_axes[spec.name]]
            for spec in self.interface.inputs
            if spec.name in self.batch_axes
        )
        return next((size for size in sizes if isinstance(size, int)), None)

    @property
    def has_other_axes(self) -> bool:
        """Whether an input has a dynamic axis besides the batch."""
        return any(
            isinstance(dim, str) and dim != BATCH for spec in self.interface.inputs for dim in spec.shape
        )


Pass = Callable[[Work], Change | None]
