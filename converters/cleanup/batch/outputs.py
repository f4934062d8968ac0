"""This rewrite moves the batch to the front of the outputs of a graph whose batch is dynamic already.

[L, N, E]  →  [N, L, E]          [N × A, 4]  →  [N, A, 4]
"""

from converters.cleanup.batch.lifter import to_front
from converters.cleanup.state import Change, State
from converters.graph.editing import Builder, replace_output
from converters.graph.structure import ragged
from converters.predictor.runner import Arrays


def batch_to_front(state: State) -> Change | None:
    graph = state.graph
    alone = state.runs[-1].outputs
    both = state.session().run(state.batch_feeds(2)[0])
    build, varying = Builder(graph, "batch"), ragged(graph)
    dropped: dict[str, tuple[int, ...]] = {}
    for value in list(graph.outputs):
        name = value.name or ""
        shape = alone[name].shape
        doubled = [(*shape[:axis], 2 * size, *shape[axis + 1 :]) for axis, size in enumerate(shape)]
        axis = doubled.index(both[name].shape) if both[name].shape in doubled else None
        if axis is None or value in varying or (axis, shape[0]) == (0, 1):
            continue
        if shape[axis] == 1:
            replace_output(value, build.op("Transpose", value, perm=to_front(axis, len(shape))))
            dropped[name] = (axis,)
        elif axis == 0:
            source = next(item for item in graph.inputs if item.name in state.batch_axes)
            count = build.op("Gather", build.op("Shape", source), [state.batch_axes[source.name or ""]])
            rest = build.slice(build.op("Shape", value), 0, 1, len(shape))
            replace_output(value, build.op("Reshape", value, build.op("Concat", count, [-1], rest, axis=0)))
            dropped[name] = ()
    if not dropped:
        return None

    def in_front(arrays: Arrays) -> Arrays:
        return arrays | {name: arrays[name].squeeze(axes)[None] for name, axes in dropped.items()}

    return Change(f"moved the batch to axis 0 of {', '.join(dropped)}", outputs=in_front)
