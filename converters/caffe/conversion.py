"""This module turns a prototxt and its weights into a graph that is dynamic wherever the network allows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir
from onnx_ir.passes import PassError, common

from converters.caffe.caffemodel import read_blobs
from converters.caffe.definition import read_definition
from converters.caffe.feeds import Feed
from converters.caffe.importer import Imported, import_network
from converters.caffe.layer import ANY_BATCH, Shape, any_side
from converters.caffe.network import Network, Top, wire_network
from converters.caffe.registry import bind_layers, layer_types
from converters.caffe.weights import Weights
from converters.errors import EngineryError
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.frontends.inputs import InputPlan, asked_inputs, plan_inputs, shown
from converters.graph.interface import BATCH, Tensor
from converters.progress import report
from converters.settings.shapes import InputSettings
from converters.settings.source import ExportSettings

SIZES = "dynamic sizes"

Attempt = Callable[[InputPlan], Imported]


@dataclass(frozen=True)
class Conversion:
    """This is a network, its graph, and the inputs that the graph takes."""

    network: Network
    imported: Imported
    plan: InputPlan


def convert(settings: ExportSettings) -> Conversion:
    source = settings.source
    report("converting the layers")
    types = layer_types(source.layers)
    network = wire_network(read_definition(source.file), settings.outputs, types)
    calls = bind_layers(network, types, source.ignore_fields)
    blobs = read_blobs(source.weights) if source.weights else {}

    def attempt(plan: InputPlan) -> Imported:
        weights = Weights(source.weights.name if source.weights else None, blobs, network.definition.layers)
        imported = import_network(network, calls, weights, _shapes(plan))
        if source.weights:
            weights.refuse_skipped(source.weights, source.ignore_weights)
        for value, spec in zip(imported.model.graph.inputs, plan.native, strict=True):
            value.shape = ir.Shape(spec.shape)
        return imported

    plan, warnings = _plan(network, settings), []
    tuned = plan.sides("opt")
    try:
        imported = attempt(plan.with_sizes(tuned))
    except EngineryError as error:
        # A fault that has nothing to do with the batch is raised again here, with the file's own sizes.
        plan = plan.with_batch(network.batch)
        imported = _at_the_asked_size(plan.with_sizes(tuned), network, attempt)
        warnings.append(f"{_where(error)} ties the network to the file's batch of {network.batch}.")
    if len(plan.axes) > 1:
        imported = _with_dynamic_sides(plan, attempt)
    imported.findings.warnings += warnings
    if source.layers:
        _check_user_layers(imported)
    return Conversion(network, imported, plan)


def _at_the_asked_size(plan: InputPlan, network: Network, attempt: Attempt) -> Imported:
    """Blames the config's size, and not the files, if they convert at their own."""
    try:
        return attempt(plan)
    except EngineryError as error:
        own = tuple(
            spec.model_copy(update={"shape": feed.shape})
            for spec, feed in zip(plan.native, network.feeds, strict=True)
        )
        stated = all(spec.shape and "?" not in spec.shape for spec in own)
        if own == plan.native or not stated:
            raise
        try:
            attempt(replace(plan, native=own))
        except EngineryError:
            raise error from error.__cause__
        sizes = ", ".join(f"'{spec.name}' {shown(spec.shape[1:])}" for spec in own)
        fault = error.cause.splitlines()[-1].strip()
        raise EngineryError(
            f"The network takes {sizes}, but not the size in the config: {fault}",
            "Keep the file's size, or end the network before that layer with `outputs`.",
        ) from error


def _with_dynamic_sides(plan: InputPlan, attempt: Attempt) -> Imported:
    """Stand-ins hide whether sizes agree, so the graph is held against those made for fixed sizes."""
    axes = ", ".join(name for name in plan.axes if name != BATCH)
    fix = "Give numbers in the input's `shape`, and list the model once for each size that you need."
    ends, fixed = [plan.sides("min"), plan.sides("max")], []
    for sizes in ends + plan.sides_between():
        try:
            fixed.append((plan.with_sizes(sizes), attempt(plan.with_sizes(sizes))))
        except EngineryError as error:
            if sizes in ends:  # between them, many networks take only multiples of their stride
                shown = ", ".join(f"{name} = {size}" for name, size in sizes.items())
                raise EngineryError(
                    f"The network cannot take {shown}. {error.cause}", f"Change those under `axes`. Or: {fix}"
                ) from error
    try:
        imported = attempt(plan)
    except EngineryError as error:
        raise EngineryError(f"{_where(error)} needs one fixed size, so {axes} cannot vary.", fix) from error
    session, runs = Session(imported.model), []
    for seed, (sized, truth) in enumerate(fixed):
        feeds = sized.to_native(sized.probe("min", seed))
        runs.append((Session(truth.model).run(feeds), session.run(feeds)))
    imported.findings.require(compare(SIZES, runs), f"A layer depends on the size. {fix}")
    return imported


def _where(error: EngineryError) -> str:
    return error.cause.partition(" (")[0]


def declared_inputs(network: Network) -> list[Tensor]:
    """The file's batch binds nothing, so an axis of that size in first place is the batch."""
    shapes = {feed.name: feed.shape for feed in network.feeds}
    shapes |= {name: (BATCH, *shape[1:]) for name, shape in shapes.items() if shape[:1] == (network.batch,)}
    return [Tensor(name=name, dtype="float32", shape=shape) for name, shape in shapes.items()]


def _plan(network: Network, settings: ExportSettings) -> InputPlan:
    given = asked_inputs(settings, [feed.name for feed in network.feeds])
    for feed in network.feeds:
        asked = given.get(feed.name, InputSettings())
        if not feed.shape and asked.shape is None:
            raise EngineryError(
                f"'{network.definition.file}' does not state the shape of the input '{feed.name}'.",
                f"Give it without the batch, as in inputs: {{{feed.name}: {{shape: [3, 224, 224]}}}}.",
            )
        given[feed.name] = asked.model_copy(update={"range": asked.range or _index_range(network, feed)})
    settings = settings.model_copy(update={"inputs": given})
    plan = plan_inputs(declared_inputs(network), settings, resizable=True)
    return plan.with_sizes({name: span.max for name, span in settings.axes.items() if span.min == span.max})


def _index_range(network: Network, feed: Feed) -> tuple[float, float] | None:
    """Caffe has only floats, so an input that is read as indices needs its probes kept in bounds."""
    for layer, bottoms in network.steps.items():
        if layer.type == "Embed" and Top(feed.name) in bottoms:
            return 0, int(layer.body.block("embed_param").text("input_dim")) - 1
        if layer.type == "BatchReindex" and Top(feed.name) in bottoms[1:]:
            return 0, 0
    return None


def _shapes(plan: InputPlan) -> dict[str, Shape]:
    return {
        spec.name: tuple(
            dim if isinstance(dim, int) else any_side(axis) if axis else ANY_BATCH
            for axis, dim in enumerate(spec.shape)
        )
        for spec in plan.native
    }


def _check_user_layers(imported: Imported) -> None:
    """Later layers trust the shapes that a converter states."""
    try:
        common.CheckerPass(full_check=True)(imported.model)
    except Exception as error:
        reason = error.__cause__ if isinstance(error, PassError) else error
        raise EngineryError(
            f"The graph from the converters in source.layers is not valid: {reason}",
            "Check their operators, and the `shape` that they give each result.",
        ) from error
