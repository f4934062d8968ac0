"""This rewrite moves the batch to the front of the outputs of a graph whose batch is dynamic already.

[L, N, E]  →  [N, L, E]          [N × A, 4]  →  [N, A, 4]
"""

from converters.cleanup.state import Change, State
from converters.graph.editing import Builder, replace_output
from converters.graph.shapes import Dims
from converters.graph.structure import ragged
from converters.predictor.runner import Arrays


def batch_to_front(state: State) -> Change | None:
    graph = state.graph
    alone = state.runs[-1].outputs
    both = state.session().run(state.batch_feeds(2)[0])
    build, varying = Builder(graph, "batch"), ragged(graph)
    places: dict[str, int | None] = {}
    for value in list(graph.outputs):
        name = value.name or ""
        shape, axis = alone[name].shape, _doubled_axis(alone[name].shape, both[name].shape)
        if axis is None or value in varying or (axis, shape[0]) == (0, 1):
            continue
        if shape[axis] == 1:
            order = [axis, *(other for other in range(len(shape)) if other != axis)]
            replace_output(value, build.op("Transpose", value, perm=order))
            places[name] = axis
        elif axis == 0:
            source = next(item for item in graph.inputs if item.name in state.batch_axes)
            count = build.op("Gather", build.op("Shape", source), [state.batch_axes[source.name or ""]])
            rest = build.slice(build.op("Shape", value), 0, 1, len(shape))
            replace_output(value, build.op("Reshape", value, build.op("Concat", count, [-1], rest, axis=0)))
            places[name] = None
    if not places:
        return None

    def in_front(arrays: Arrays) -> Arrays:
        moved = {
            name: arrays[name] if axis is None else arrays[name].squeeze(axis)
            for name, axis in places.items()
        }
        return arrays | {name: array[None] for name, array in moved.items()}

    return Change(f"moved the batch to axis 0 of {', '.join(places)}", outputs=in_front)


def _doubled_axis(one: Dims, two: Dims) -> int | None:
    return next(
        (axis for axis in range(len(one)) if two == (*one[:axis], 2 * one[axis], *one[axis + 1 :])), None
    )
