"""These passes settle what a caller must do to a picture, and on request fold that into the graph."""

import numpy as np
import onnx_ir as ir

from converters.cleanup.state import Change, State
from converters.errors import EngineryError
from converters.frontends.ends import adapter_name
from converters.graph.editing import Builder
from converters.graph.files import ir_dtype
from converters.graph.interface import Input, Interface
from converters.heads.table import head_of
from converters.predictor.runner import Arrays
from converters.settings.cleanup import CleanSettings
from converters.settings.preprocess import Preprocess, as_typed

_PIXELS = (0.0, 255.0)
_UNIT = (0.0, 1.0)
# No data set's deviation on 0..1 is this small, but a factor such as 1/255 or Caffe's 0.017 is.
_A_FACTOR = 0.05


def with_stated_preprocess(settings: CleanSettings, interface: Interface, for_nvinfer: bool) -> CleanSettings:
    """What the model states fills the keys that the config leaves out.

    An ONNX file may have been edited since its metadata was written. So without a `task`, which asks for what
    it states, a config's own `preprocess` is the whole of it.
    """
    given, stated = settings.preprocess, interface.card and interface.card.preprocess
    if (
        not stated
        or not (given or for_nvinfer)
        or (given and interface.framework == "onnx" and not settings.task)
    ):
        return settings
    whole = stated.overridden_by(given) if given else stated
    if for_nvinfer:
        whole = whole.for_nvinfer(given.model_fields_set if given else ())
    return settings.model_copy(update={"preprocess": whole})


def defer_uint8(state: State) -> None:
    """Gives a float model that is to take uint8 pixels its float inputs back, and names them.

    Until the fold it takes normalised values, which uint8 cannot hold.
    """
    values = {value.name: value for value in state.graph.inputs}
    for spec in state.interface.inputs:
        value = values[spec.name]
        casts = [node for node in value.consumers() if node.name == adapter_name(spec.name, "Cast")]
        if _folds(state.settings.preprocess) and spec.layout and spec.dtype == "uint8" and casts:
            own = ir.DataType(casts[0].attributes["to"].as_int())
            if own.is_floating_point():
                value.type = ir.TensorType(own)
                state.update_input(spec.name, dtype=own.numpy().name, range=None)
                state.uint8_pixels += (spec.name,)


def settle_preprocess(state: State) -> None:
    """Records `preprocess` on each picture input. Unasked, only an input of plain pixels gets one."""
    asked, interface = state.settings.preprocess, state.interface
    pictures = [spec for spec in interface.inputs if spec.layout]
    if asked and not pictures:
        shown = ", ".join(f"'{spec.name}' is {list(spec.shape)}" for spec in interface.inputs)
        raise EngineryError(
            f"`preprocess` is for pictures, but the model takes none: {shown}.",
            "Remove it and give the data as .npy arrays, or set `layout` on the input that is a picture.",
        )
    stated = interface.card and interface.card.preprocess
    if asked and stated and _normalises(stated) and not _normalises(asked):
        state.warn(
            f"The model states {as_typed(stated.mean, stated.std)}, but `preprocess` feeds it plain pixels. "
            "Add both keys, unless the graph now normalises its input itself."
        )
    for spec in pictures:
        state.update_input(spec.name, preprocess=_settled(spec, asked, interface))


def fold_preprocess(state: State) -> Change | None:
    """input ─ model     →     input ─ Sub(mean) ─ Mul(1 / std) ─ model

    They stay out of the first Conv's weights: its padding would then be black, not the mean.
    """
    folded = {spec.name: spec for spec in state.interface.inputs if _folds(spec.preprocess)}
    if not folded:
        return None
    build, moved = Builder(state.graph, "preprocess", before=state.graph[0]), {}
    for value in state.graph.inputs:
        if spec := folded.get(value.name or ""):
            moved[spec.name] = _normalise(build, value, spec, spec.name in state.uint8_pixels).name or ""
            state.update_input(spec.name, preprocess=_left_to_the_caller(spec), range=None)

    def as_pixels(feeds: Arrays) -> Arrays:
        pixels = dict(feeds)
        for name, spec in folded.items():
            mean, std = _mean_and_std(spec)
            values = feeds[name] * std + mean
            is_uint8 = name in state.uint8_pixels
            pixels[name] = np.rint(values).astype(np.uint8) if is_uint8 else values.astype(spec.dtype)
        return pixels

    detail = f"moved (pixel - mean) / std into the graph, for {', '.join(folded)}"
    return Change(detail, feeds=as_pixels, moved=moved)


def _settled(spec: Input, asked: Preprocess | None, interface: Interface) -> Preprocess | None:
    channels = spec.shape[1 if spec.layout == "nchw" else 3]
    detects = head_of(interface.output_names).selects
    repaired_ssd = detects and interface.framework != "caffe" and spec.preprocess is not None
    stated = interface.card and interface.card.preprocess
    own = spec.preprocess or stated or (Preprocess() if spec.dtype == "uint8" else None)
    wanted = asked or own or (Preprocess() if spec.range == _PIXELS else None)
    if wanted is None or (asked is None and channels not in (1, 3)):
        return None
    color = wanted.color or (own and own.color) or ("gray" if channels == 1 else "rgb")
    needed = 1 if color == "gray" else 3
    if channels != needed or max(len(wanted.mean), len(wanted.std)) > needed:
        raise EngineryError(
            f"`preprocess` describes {max(needed, len(wanted.mean), len(wanted.std))} channels, but input "
            f"'{spec.name}' has {channels}.",
            "Use `color: gray` with one mean and one std for one channel, and `rgb` or `bgr` for three. Give "
            "the data of any other input as .npy arrays.",
        )
    if _normalises(wanted) and np.dtype(spec.dtype).kind != "f":
        raise EngineryError(
            f"Input '{spec.name}' is {spec.dtype}, so it takes plain pixels, to which preprocess.mean and "
            "preprocess.std cannot be applied.",
            "If the model normalises its input itself, remove both keys. If it was made for floats, "
            "add `fold: true`, or give the input `dtype: float32`.",
        )
    if _normalises(wanted) and repaired_ssd:
        raise EngineryError(
            f"Input '{spec.name}' takes plain pixels, and any normalisation is inside the model, so "
            "preprocess.mean and preprocess.std would be applied on top of it.",
            "Remove both keys.",
        )
    if repaired_ssd and color == "bgr":
        raise EngineryError(
            f"preprocess.color is bgr, but input '{spec.name}' of a TensorFlow SSD takes RGB.",
            "Remove the key.",
        )
    if asked and _for_unit_scale(asked) and not _folds_unit_input(spec, asked):
        _refuse_unit_scale(asked)
    return wanted.model_copy(update={"color": color})


def _for_unit_scale(preprocess: Preprocess) -> bool:
    """Whether `mean` or `std` was written for pixels of 0..1."""
    return 0 < max(map(abs, preprocess.mean)) < 1 or max(preprocess.std) < 1


def _folds_unit_input(spec: Input, preprocess: Preprocess) -> bool:
    """Whether the config says that the engine takes 0..1, and normalises that in its graph."""
    in_unit = max(map(abs, preprocess.mean)) <= 1 and max(preprocess.std) <= 1
    return preprocess.fold and spec.range == _UNIT and in_unit and _for_unit_scale(preprocess)


def _refuse_unit_scale(asked: Preprocess) -> None:
    mean, std = np.array(asked.mean), np.array(asked.std)
    small_mean = 0 < np.abs(mean).max() <= 1
    if std.max() < _A_FACTOR and not small_mean:
        mistake, std = "`std` looks like a factor to multiply by", 1 / std
    else:
        mistake = "these numbers are for pixels of 0..1, as in PyTorch"
        mean, std = mean * 255 if small_mean else mean, std * 255 if std.max() <= 1 else std
    folded = " For an engine that takes 0..1, keep them and give the input `range: [0, 1]`." * asked.fold
    raise EngineryError(
        f"`preprocess` computes (pixel - mean) / std on pixels of 0..255, but has "
        f"{as_typed(asked.mean, asked.std)}: {mistake}.",
        f"Write {as_typed(mean, std)}.{folded}",
    )


def _normalises(preprocess: Preprocess) -> bool:
    return any(preprocess.mean) or set(preprocess.std) != {1}


def _folds(preprocess: Preprocess | None) -> bool:
    return preprocess is not None and preprocess.fold and _normalises(preprocess)


def _mean_and_std(spec: Input) -> tuple[np.ndarray, np.ndarray]:
    assert spec.preprocess is not None
    shape = (1, -1, 1, 1) if spec.layout == "nchw" else (1, 1, 1, -1)
    return np.reshape(spec.preprocess.mean, shape), np.reshape(spec.preprocess.std, shape)


def _normalise(build: Builder, pixels: ir.Value, spec: Input, as_uint8: bool) -> ir.Value:
    readers, result = pixels.uses(), pixels
    if as_uint8:
        result = build.cast(pixels, ir_dtype(spec.dtype))
        pixels.type = ir.TensorType(ir.DataType.UINT8)
    mean, std = _mean_and_std(spec)
    if mean.any():
        result = build.op("Sub", result, mean.astype(spec.dtype))
    if (std != 1).any():
        result = build.op("Mul", result, (1 / std).astype(spec.dtype))
    for node, index in readers:
        node.replace_input_with(index, result)
    return result


def _left_to_the_caller(spec: Input) -> Preprocess:
    assert spec.preprocess is not None
    std = 255.0 if _folds_unit_input(spec, spec.preprocess) else 1.0
    return spec.preprocess.model_copy(update={"mean": (0.0,), "std": (std,)})
