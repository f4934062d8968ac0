"""Settles the inputs that TensorFlow's process has found."""

from pathlib import Path
from typing import Any

from converters.errors import EngineryError
from converters.evaluate.runtime import Arrays
from converters.frontends.inputs import InputPlan, infer_layout, plan_inputs
from converters.graph.interface import Input, Tensor
from converters.settings.shapes import InputSettings
from converters.settings.source import ExportSettings
from converters.tensorflow.arrays import save_arrays
from converters.tensorflow.ssd.repair import plan_pixels


class Planner:
    """Answers that process's question, and leaves it the checks' feeds."""

    plan: InputPlan
    feeds: list[Arrays]

    def __init__(self, settings: ExportSettings, folder: Path) -> None:
        self._settings, self._folder = settings, folder

    def __call__(self, question: dict[str, Any]) -> dict[str, Any]:
        try:
            self.plan = _plan(question["inputs"], question["ssd"], self._settings)
        except EngineryError as error:
            raise EngineryError(f"{error.cause} {question['declined']}".strip(), error.fix) from error
        self.feeds = self.plan.probes()
        for run, feeds in enumerate(self.feeds):
            save_arrays(self._folder / f"feeds{run}.npz", self.plan.to_native(feeds))
        return {
            "shapes": {
                spec.name: [size if isinstance(size, int) else None for size in spec.shape]
                for spec in self.plan.native
            },
            "nchw": [spec.name for spec in as_converted(self.plan) if spec not in self.plan.native],
            "runs": len(self.feeds),
        }


def declared_input(described: dict[str, Any]) -> Input:
    tensor = declared_tensor(described)
    return Input(**dict(tensor), layout=infer_layout(tensor.shape, tensor.dtype, "nhwc"))


def declared_tensor(described: dict[str, Any]) -> Tensor:
    return Tensor(**described | {"shape": described["shape"] or ()})


def _plan(described: list[dict[str, Any]], ssd: bool, settings: ExportSettings) -> InputPlan:
    given = {name.removesuffix(":0"): asked for name, asked in settings.inputs.items()}
    # The other process has checked the names. One that is not here feeds none of the chosen outputs.
    inputs = {each["name"]: given.get(each["name"], InputSettings()) for each in described}
    for each in described:
        if each["shape"] is None and inputs[each["name"]].shape is None:
            raise EngineryError(
                f"The model does not state the shape of its input '{each['name']}'.",
                f"Give inputs.{each['name']}.shape, without the batch, or a constant for it in source.pin.",
            )
    settings = settings.model_copy(update={"inputs": inputs})
    if ssd:
        return plan_pixels(described[0]["name"], described[0]["shape"][1:], settings)
    return plan_inputs([declared_tensor(each) for each in described], settings, "nhwc")


def as_converted(plan: InputPlan) -> tuple[Input, ...]:
    """The inputs as tf2onnx leaves them: it can make NHWC into NCHW, with no Transpose left behind."""
    return tuple(
        engine.model_copy(update={"dtype": native.dtype})
        if (native.layout, engine.layout) == ("nhwc", "nchw")
        else native
        for native, engine in zip(plan.native, plan.engine, strict=True)
    )
