"""This module finds where data enters a network: `input` lines, Input layers and data layers."""

from collections.abc import Collection
from dataclasses import dataclass

from converters.caffe.definition import Definition, LayerText
from converters.caffe.parameters import scalar
from converters.caffe.prototxt import Message

_DATA_BLOCKS = ("data_param", "image_data_param", "window_data_param", "memory_data_param", "hdf5_data_param")


@dataclass(frozen=True)
class Feed:
    name: str
    shape: tuple[int | str, ...]
    """With the file's batch. A size that the file lacks is `?`; if it lacks the rank too, this is empty."""
    layer: LayerText | None = None
    is_label: bool = False
    """A data layer's later tops are labels, unless the network itself reads them."""
    mean: tuple[float, ...] = ()
    scale: float = 1.0
    mean_file: str = ""


def find_feeds(definition: Definition, constant_types: Collection[str]) -> list[Feed]:
    """A layer with no bottom feeds the network, unless it is of a type that converts to a constant."""
    sources = [layer for layer in definition.layers if not layer.bottoms]
    layers = [layer for layer in sources if layer.type not in constant_types]
    if not layers and not definition.body.texts("input"):
        layers = [layer for layer in sources if layer.type == "DummyData"][:1]
    try:
        feeds = _legacy(definition) + [feed for layer in layers for feed in _of_layer(layer)]
    except (ValueError, KeyError) as error:
        line = layers[0].line if layers else 1
        cause = f"an input has a value of the wrong type ({error})"
        raise definition.error(line, cause, "Correct it.") from error
    return list({feed.name: feed for feed in feeds}.values())


def _sizes(texts: list[str]) -> tuple[int | str, ...]:
    return tuple(size if size > 0 else "?" for size in map(int, texts))


def _legacy(definition: Definition) -> list[Feed]:
    body = definition.body
    names, sizes = body.texts("input"), _sizes(body.texts("input_dim"))
    shapes = [_sizes(shape.texts("dim")) for shape in body.blocks("input_shape")]
    shapes = shapes or [sizes[at : at + 4] for at in range(0, len(sizes), 4)]
    if shapes and len(shapes) != len(names):
        raise definition.error(
            body.named("input_dim", "input_shape")[0].line,
            f"the file has {len(names)} `input` lines, but shapes for {len(shapes)}",
            "Give each input four input_dim lines or one input_shape.",
        )
    return [Feed(name, shape) for name, shape in zip(names, shapes or [()] * len(names), strict=True)]


def _of_layer(layer: LayerText) -> list[Feed]:
    if layer.type in ("Input", "DummyData"):
        block = layer.body.block("input_param", "dummy_data_param")
        old = zip(*(_sizes(block.texts(key)) for key in ("num", "channels", "height", "width")), strict=False)
        shapes = [_sizes(shape.texts("dim")) for shape in block.blocks("shape")] or list(old) or [()]
        return [
            Feed(top, shapes[min(at, len(shapes) - 1)], layer, is_label=at > 0 and layer.type != "Input")
            for at, top in enumerate(layer.tops)
        ]
    block = layer.body.block(*_DATA_BLOCKS, "transform_param")
    mean = tuple(scalar(float, text) for text in block.texts("mean_value"))
    scale, mean_file = scalar(float, block.text("scale", "1")), block.text("mean_file")
    shape = _picture(block, len(mean))
    first = [Feed(top, shape, layer, False, mean, scale, mean_file) for top in layer.tops[:1]]
    return first + [Feed(top, (), layer, is_label=True) for top in layer.tops[1:]]


def _picture(block: Message, means: int) -> tuple[int | str, ...]:
    """What a data layer says of its pictures. The rest is known only to its database."""
    sides = [
        int(block.text("crop_size", "0")) or int(block.text(f"new_{side}", block.text(side, "0")))
        for side in ("height", "width")
    ]
    if not all(sides):
        return ()
    gray = scalar(bool, block.text("force_gray", "false")) or not scalar(bool, block.text("is_color", "true"))
    channels = int(block.text("channels", "0")) or (1 if gray else means if means > 1 else 3)
    return (int(block.text("batch_size", "1")), channels, *sides)
