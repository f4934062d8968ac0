"""The state is a model on its way through cleanup, with the results that every rewrite must reproduce."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import onnx_ir as ir

from converters.cleanup.runs import Run, batch_of, batched_feeds, sample_feeds, together
from converters.evaluate.compare import TOLERANCE, compare
from converters.evaluate.rounding import forgive_rounding
from converters.evaluate.runtime import CannotRun, Session
from converters.findings import Check, Findings, Repair
from converters.graph.cutting import add_outputs, prune
from converters.graph.editing import Builder
from converters.graph.files import describe
from converters.graph.interface import BATCH, Interface
from converters.graph.lineage import Lineage
from converters.graph.names import key, name_of
from converters.graph.operators import RANDOM
from converters.graph.shapes import Dims, infer_shapes, static_shape
from converters.graph.structure import downstream, ragged
from converters.predictor.runner import Arrays
from converters.progress import report
from converters.settings.cleanup import CleanSettings

if TYPE_CHECKING:
    from converters.cleanup.passes.pending_nms import PendingNms

T = TypeVar("T", bound=Hashable)
_HALF_TOLERANCE = 1e-2
_MOST_NODES_LISTED = 50


@dataclass(frozen=True)
class Change:
    """A change says what a rewrite did and, if the ends changed, how old feeds and results translate."""

    detail: str
    nodes: Sequence[ir.Node] = ()
    feeds: Callable[[Arrays], Arrays] = dict
    outputs: Callable[[Arrays], Arrays] = dict
    moved: Mapping[str, str] = field(default_factory=dict)
    """Tensors whose values now go by another name."""
    proof: Callable[[str, Sequence[Run]], Check] | None = None
    """For a rewrite that removes rounding, and so cannot reproduce the runs: its own check on their feeds."""


@dataclass
class State:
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
    uint8_pixels: tuple[str, ...] = ()
    """The float inputs that `preprocess.fold` is to turn into uint8."""
    unpadded: str = ""
    """Why the sizes that depend on the image were not made fixed."""
    selection_runs: list[Run] | None = None
    """Once they are: runs of the graph's last part in which something is selected."""
    exported: "State | None" = None
    """The state before any rewrite, kept only for a graph that selects rows."""
    before_padding: ir.Model | None = None
    """What a padded graph is proved against."""
    nms: "PendingNms | None" = None
    """The NMS that is to end the graph."""
    _loaded: Session | None = None

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph

    def run(self, passes: Iterable["Pass"]) -> "State":
        for each in passes:
            each(self)
        return self

    def fork(self) -> "State":
        """A copy to try a rewrite on. The weights are shared."""
        return replace(self, model=self.model.clone(), findings=copy.deepcopy(self.findings), _loaded=None)

    def adopt(self, fork: "State") -> None:
        vars(self).update(vars(fork))

    def warn(self, warning: str) -> None:
        self.findings.warnings.append(warning)

    def record(self) -> None:
        """Takes what the graph computes now as the truth."""
        self.runs, self.unchecked = [], ""
        if drawn := next((node for node in self.graph.all_nodes() if node.op_type in RANDOM), None):
            self.unchecked = f"{self.cite(drawn)} draws random numbers"
            return
        try:
            samples = sample_feeds(self.interface, self.batch_axes)
            self.runs = [Run(feeds, self.session().run(feeds)) for feeds in samples]
        except CannotRun as error:
            self.unchecked = error.cause

    def apply(self, name: str, edit: "Edit") -> bool:
        """Runs a rewrite. If it changed anything, lists the repair and checks the result."""
        lineage = Lineage(self.model)
        change = edit(self)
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
            self._prove(name, change.proof) if change.proof and self.runs else self.check(name),
            "The repair changed what the model computes, so nothing was written. Name earlier tensors in "
            "`outputs` to find the first that differs, and report the model to Enginery's maintainers.",
        )
        return True

    def _prove(self, name: str, proof: Callable[[str, Sequence[Run]], Check]) -> Check:
        """The rewritten graph takes the export's place as the truth."""
        check = proof(name, self.runs)
        self.record()
        self.exported = self.exported and replace(self.fork(), exported=None)
        return check

    def refresh(self, **changes: object) -> None:
        """Brings the interface's inputs up to date with the graph's."""
        known = {spec.name: spec for spec in self.interface.inputs}
        tensors = map(describe, self.graph.inputs)
        inputs = tuple(known[tensor.name].model_copy(update=dict(tensor)) for tensor in tensors)
        self.interface = self.interface.model_copy(update={"inputs": inputs} | changes)

    def update_input(self, name: str, **changes: object) -> None:
        inputs = (s.model_copy(update=changes) if s.name == name else s for s in self.interface.inputs)
        self.interface = self.interface.model_copy(update={"inputs": tuple(inputs)})

    def check(self, name: str) -> Check:
        """Compares the graph with the runs. If it passes, its own results are the truth from now on."""
        if not self.runs:
            reason = self.unchecked
            self.record()  # the pass may have removed the obstacle
            return Check.not_run(name, reason)
        check, results = self.reproduce(name, self.runs_to_check())
        if check.status != "failed":
            self.runs = [Run(run.feeds, result) for run, result in zip(self.runs, results, strict=False)]
        return check

    def reproduce(self, name: str, runs: Sequence[Run]) -> tuple[Check, list[Arrays]]:
        """Whether the graph gives what these runs hold, and what it does give."""
        try:
            results = [self.session().run(run.feeds) for run in runs]
        except CannotRun as error:
            return Check(name=name, status="failed", detail=error.cause), []
        check = compare(name, zip((run.outputs for run in runs), results, strict=True), self.tolerance)
        both = [(run.feeds, result, run.outputs) for run, result in zip(runs, results, strict=True)]
        return forgive_rounding(check, lambda: self.model, both, self.tolerance), results

    def runs_to_check(self) -> list[Run]:
        """The recorded runs, and a batch of two of them if the graph takes one."""
        pair = [together(self.runs, self.interface, 2)] if self.batchable and self.runs else []
        return self.runs + pair

    def batch_feeds(self, *counts: int) -> list[Arrays]:
        """A batch of different images for each of these sizes."""
        return [batched_feeds(batch_of(self.runs, count), self.interface) for count in counts]

    def session(self) -> Session:
        """The graph as the last pass left it, loaded once."""
        # The optimiser takes longer than it saves on a few images, and changes a Q/DQ graph's numbers.
        self._loaded = self._loaded or Session(self.model, optimize=False)
        return self._loaded

    def observe(self, values: Sequence[ir.Value], feeds: Iterable[Arrays] | None = None) -> list[Arrays]:
        """What these tensors of the main graph hold for each set of feeds, by default the recorded ones."""
        feeds = [run.feeds for run in self.runs] if feeds is None else list(feeds)
        if not values or not feeds:
            return [{} for _ in feeds]
        outputs = list(self.graph.outputs)
        add_outputs(self.graph, values)
        try:
            session = Session(self.model, optimize=False)
        finally:
            self.graph.outputs[:] = outputs
        names = list(dict.fromkeys(map(name_of, values)))
        return [session.run(one, names) for one in feeds]

    def observe_shapes(self, values: Iterable[ir.Value], feeds: list[Arrays]) -> dict[ir.Value, list[Dims]]:
        """Each tensor's shape for each set of feeds. It spares the memory that their values would take."""
        build = Builder(self.graph, "measure")
        nodes = {value: build.node("Shape", value) for value in dict.fromkeys(values)}
        try:
            seen = self.observe([node.outputs[0] for node in nodes.values()], feeds)
        finally:
            self.graph.remove(nodes.values(), safe=True)
        return {value: [tuple(run[key(node)].tolist()) for run in seen] for value, node in nodes.items()}

    def invariants(self, values: Sequence[ir.Value], of: Callable[[np.ndarray], T]) -> dict[ir.Value, T]:
        """What `of` makes of each tensor, for those where that is the same in every run."""
        seen = self.observe(values, (run.feeds for run in self.runs_to_check())) if values else []
        found = {value: {of(arrays[name_of(value)]) for arrays in seen} for value in values}
        return {value: answers.pop() for value, answers in found.items() if len(answers) == 1}

    def shapes(self, values: Sequence[ir.Value]) -> dict[ir.Value, Dims]:
        """The shapes that never vary, inferred or else measured. Other tensors are left out."""
        if any(static_shape(value) is None for value in values):
            infer_shapes(self.model)
        known = {value: shape for value in values if (shape := static_shape(value)) is not None}
        varying = ragged(self.graph)
        unknown = [value for value in values if value not in known and value not in varying and value.name]
        for value, shape in self.invariants(unknown, lambda array: getattr(array, "shape", None)).items():
            if shape is not None:
                known[value], value.shape = shape, ir.Shape(shape)
        return known

    def image_values(self) -> set[ir.Value]:
        """The tensors that an image's values can affect."""
        inputs = [value for value in self.graph.inputs if value.name in self.batch_axes]
        return downstream(self.graph, inputs, values_only=True)

    def cite(self, node: ir.Node) -> str:
        """A node as messages name it: with its source layer, where that has another name."""
        names = {value.name for value in node.outputs}
        layers = [layer for layer, tensor in self.interface.layers.items() if tensor in names]
        source = f" (layer '{layers[0]}')" if layers and node.name not in layers else ""
        return f"{node.op_type} node '{node.name}'{source}"

    @property
    def tolerance(self) -> float:
        ends = (*self.graph.inputs, *self.graph.outputs, *self.graph.initializers.values())
        half = any(value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) for value in ends)
        return _HALF_TOLERANCE if half else TOLERANCE

    @property
    def fixed_batch(self) -> int | None:
        sizes = (s.shape[self.batch_axes[s.name]] for s in self.interface.inputs if s.name in self.batch_axes)
        return next((size for size in sizes if isinstance(size, int)), None)

    @property
    def has_other_axes(self) -> bool:
        """Whether an input has a dynamic axis besides the batch."""
        return any(isinstance(dim, str) and dim != BATCH for s in self.interface.inputs for dim in s.shape)


Pass = Callable[[State], bool | None]
"""A pass changes the state in place. A rewrite also says whether it found anything to do."""
Edit = Callable[[State], Change | None]


def rewrite(name: str, edit: Edit) -> Pass:
    """A pass that is listed among the repairs under this name, and checked against the recorded runs."""
    return lambda state: state.apply(name, edit)


def until_stable(*rewrites: Pass) -> Pass:
    """A pass that repeats these, since one of them may uncover work for another."""

    def repeat(state: State) -> None:
        while [each for each in rewrites if each(state)]:
            pass

    return repeat
