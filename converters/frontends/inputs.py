"""This module joins what a model says of its inputs with what the config says."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from converters.data.generated import probe
from converters.errors import EngineryError, suggest
from converters.frontends.declared import Declared
from converters.graph.interface import BATCH, Input, Interface, Size, Tensor
from converters.predictor.runner import Arrays
from converters.settings.shapes import InputSettings, Span, size_problem
from converters.settings.source import ExportSettings

Layout = Literal["nchw", "nhwc"]
Shape = tuple[int | str, ...]

FROM_OTHER_LAYOUT = {"nchw": (0, 3, 1, 2), "nhwc": (0, 2, 3, 1)}
"""The permutation that brings a picture into each layout."""


@dataclass(frozen=True)
class InputPlan:
    """This has each input as the source takes it, and as the engine will. Layout and type may differ."""

    native: tuple[Input, ...]
    engine: tuple[Input, ...]
    axes: dict[str, Span]

    def __post_init__(self) -> None:
        if problem := size_problem({spec.name: spec.shape for spec in self.engine}, self.axes):
            raise EngineryError(
                f"The model's input is too large: {problem}.",
                "Give a smaller shape or batch. If the model's file fixes them, export it again smaller.",
            )

    def probes(self) -> list[Arrays]:
        """Feeds for the exported graph, at the smallest and the largest shapes."""
        return [self.probe("min", seed=0), self.probe("max", seed=1)]

    def probe(self, size: Size, seed: int) -> Arrays:
        return probe(Interface(framework="onnx", inputs=self.engine, outputs=(), axes=self.axes), size, seed)

    def with_batch(self, size: int) -> "InputPlan":
        """The plan for a graph whose batch is fixed. `axes` still holds the sizes that were asked for."""
        return replace(self.with_sizes({BATCH: size}), axes=self.axes)

    def with_sizes(self, sizes: Mapping[str, int]) -> "InputPlan":
        """The plan in which these axes are fixed."""

        def fixed(spec: Input) -> Input:
            shape = tuple(sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in spec.shape)
            return spec.model_copy(update={"shape": shape})

        axes = {name: span for name, span in self.axes.items() if name not in sizes}
        return InputPlan(tuple(map(fixed, self.native)), tuple(map(fixed, self.engine)), axes)

    def sides(self, size: Size) -> dict[str, int]:
        """The sizes of the dynamic axes other than the batch."""
        return {name: getattr(span, size) for name, span in self.axes.items() if name != BATCH}

    def sides_between(self) -> list[dict[str, int]]:
        """The tuned sizes, and the next. The ends of a range are often round, and hide what odd sizes do."""
        tuned = self.sides("opt")
        beside = {
            name: size + 1 if size < self.axes[name].max else max(size - 1, self.axes[name].min)
            for name, size in tuned.items()
        }
        return [sizes for sizes in (tuned, beside) if sizes not in (self.sides("min"), self.sides("max"))]

    def only(self, names: Collection[str]) -> "InputPlan":
        """The plan for a graph that takes no other inputs than these."""
        native = tuple(spec for spec in self.native if spec.name in names)
        return InputPlan(native, tuple(spec for spec in self.engine if spec.name in names), self.axes)

    def to_native(self, feeds: Arrays) -> Arrays:
        """The same feeds, for the source."""
        converted = {}
        for native, engine in zip(self.native, self.engine, strict=True):
            array = feeds[engine.name]
            if native.layout and native.layout != engine.layout:
                array = array.transpose(FROM_OTHER_LAYOUT[native.layout])
            converted[native.name] = np.asarray(array, native.dtype, order="C")
        return converted


def plan_inputs(
    declared: Sequence[Tensor], settings: ExportSettings, usual: Layout = "nchw", *, resizable: bool = False
) -> InputPlan:
    """Settles every size, or says which key must give it.

    In `declared`, any text is an open axis, and an empty shape may be an unknown rank. `usual` is the
    framework's layout. `resizable` lets the config override a size that the model states.
    """
    given = asked_inputs(settings, [tensor.name for tensor in declared])
    if BATCH in settings.axes:
        raise EngineryError(f"axes.{BATCH} is the batch.", "Give its sizes in the model's `batch` key.")
    native, engine = [], []
    for tensor in declared:
        asked = given.get(tensor.name, InputSettings())
        shape = _closed(tensor.name, _merged(tensor, asked, resizable), settings)
        layout = infer_layout(shape, tensor.dtype, usual) or asked.layout
        if layout and len(shape) != 4:
            raise EngineryError(
                f"inputs.{tensor.name}.layout is for pictures, but the input's shape is {shown(shape)}.",
                "Remove the key.",
            )
        own = Input(name=tensor.name, dtype=tensor.dtype, shape=shape, layout=layout, range=asked.range)
        native.append(own)
        engine.append(_as_asked(own, asked))
    used = {dim for tensor in native for dim in tensor.shape if isinstance(dim, str)}
    if unused := [name for name in settings.axes if name not in used]:
        raise EngineryError(
            f"axes.{unused[0]} is not an axis of any input.",
            f"Use the name in an input's `shape`, or remove it. {suggest(unused[0], sorted(used - {BATCH}))}",
        )
    return InputPlan(tuple(native), tuple(engine), {BATCH: settings.batch} | settings.axes)


def asked_inputs(settings: ExportSettings, names: Sequence[str]) -> dict[str, InputSettings]:
    """What the config says of each input, by the model's own names."""
    return {known_name(name, names): asked for name, asked in settings.inputs.items()}


def known_name(name: str, valid: Sequence[str]) -> str:
    """The model's own spelling of a name in the config. TensorFlow's `:0` may be there or not."""
    for spelling in (name, name.removesuffix(":0"), name + ":0"):
        if spelling in valid:
            return spelling
    raise EngineryError(f"inputs: the model has no input '{name}'.", suggest(name, valid))


def infer_layout(shape: Shape, dtype: str, usual: Layout = "nchw") -> Layout | None:
    """A picture has four axes, of which the second or the last holds one or three channels."""
    if len(shape) != 4 or not (dtype.startswith("float") or dtype in ("uint8", "int8")):
        return None
    first, last = shape[1] in (1, 3), shape[3] in (1, 3)
    if first == last:
        return usual if first else None
    return "nchw" if first else "nhwc"


def as_tensor(declared: Declared) -> Tensor:
    shape = tuple("?" if size is None else size for size in declared.shape or ())
    return Tensor(name=declared.name, dtype=declared.dtype, shape=shape)


def as_input(tensor: Tensor, usual: Layout = "nchw") -> Input:
    return Input(**dict(tensor), layout=infer_layout(tensor.shape, tensor.dtype, usual))


def shown(shape: Sequence[int | str]) -> str:
    """A shape as the config writes it."""
    return f"[{', '.join(map(str, shape))}]"


def _permuted(shape: Shape, layout: Layout) -> Shape:
    return tuple(shape[axis] for axis in FROM_OTHER_LAYOUT[layout])


def _as_asked(own: Input, asked: InputSettings) -> Input:
    layout = asked.layout or own.layout
    shape = _permuted(own.shape, layout) if layout and layout != own.layout else own.shape
    return own.model_copy(update={"shape": shape, "layout": layout, "dtype": asked.dtype or own.dtype})


def _fits(declared: Shape, shape: Shape) -> bool:
    return all(isinstance(own, str) or own == dim for own, dim in zip(declared, shape, strict=True))


def _merged(tensor: Tensor, asked: InputSettings, resizable: bool) -> Shape:
    """The config's shape, in the model's own layout."""
    if asked.shape is None:
        return tensor.shape
    shape: Shape = (tensor.shape[0] if tensor.shape else BATCH, *asked.shape)
    if not tensor.shape:
        return shape
    key, own = f"inputs.{tensor.name}.shape", shown(tensor.shape[1:])
    if len(shape) != len(tensor.shape):
        fix = f"Give {len(tensor.shape) - 1} sizes."
        if len(asked.shape) == len(tensor.shape):
            fix = f"Leave the batch out: write {shown(asked.shape[1:])}."
        raise EngineryError(f"{key} is {shown(asked.shape)}, but the model takes {own} and a batch.", fix)
    if _fits(tensor.shape, shape):
        return shape
    layout = infer_layout(tensor.shape, tensor.dtype)
    if layout and asked.layout not in (None, layout):
        shape = _permuted(shape, layout)
    if resizable or _fits(tensor.shape, shape):
        return shape
    fix = "Remove the key, or export the model again at that size."
    if layout and _fits(tensor.shape, _permuted(shape, layout)):
        other = "nchw" if layout == "nhwc" else "nhwc"
        fix = f"The model is {layout.upper()}. Add `layout: {other}` for an engine that takes this shape."
    raise EngineryError(f"{key} is {shown(asked.shape)}, but the model fixes it at {own}.", fix)


def _closed(name: str, shape: Shape, settings: ExportSettings) -> Shape:
    """Names the batch, and refuses any other axis whose sizes nobody gives."""
    if shape and isinstance(shape[0], str) and shape[0] not in settings.axes:
        shape = (BATCH, *shape[1:])
    unsized = [dim for dim in shape if isinstance(dim, str) and dim != BATCH and dim not in settings.axes]
    if not unsized:
        return shape
    axis = unsized[0] if unsized[0].isidentifier() else "NAME"
    raise EngineryError(
        f"Input '{name}' has the shape {shown(shape)}, and nothing gives the size of "
        f"{', '.join(dict.fromkeys(unsized))}.",
        f"Give numbers in inputs.{name}.shape, without the batch. For a size that varies, name the axis "
        f"there and add `axes: {{{axis}: {{min: ..., opt: ..., max: ...}}}}`.",
    )
