"""This module settles the inputs that have been found in a TensorFlow graph."""

from dataclasses import replace

from converters.errors import EngineryError
from converters.frontends.inputs import InputPlan, as_tensor, plan_inputs
from converters.graph.interface import Input
from converters.predictor.runner import Arrays
from converters.settings.preprocess import Preprocess
from converters.settings.shapes import InputSettings
from converters.settings.source import ExportSettings
from converters.tensorflow.messages import FoundInputs, SettledInputs


class Planner:
    """This settles the inputs against the config, and keeps the plan and the checks' feeds for later."""

    plan: InputPlan
    feeds: list[Arrays]

    def __init__(self, settings: ExportSettings) -> None:
        self._settings = settings

    def settle(self, found: FoundInputs) -> SettledInputs:
        try:
            self.plan = plan = _plan(found, self._settings)
        except EngineryError as error:
            raise EngineryError(f"{error.cause} {found.declined}".strip(), error.fix) from error
        self.feeds = plan.probes()
        shapes = {spec.name: [n if isinstance(n, int) else None for n in spec.shape] for spec in plan.native}
        nchw = [spec.name for spec in as_converted(plan) if spec not in plan.native]
        return SettledInputs(shapes, nchw, [plan.to_native(feeds) for feeds in self.feeds])


def _plan(found: FoundInputs, settings: ExportSettings) -> InputPlan:
    given = {name.removesuffix(":0"): asked for name, asked in settings.inputs.items()}
    # The names have been checked. One that is not here feeds none of the chosen outputs.
    inputs = {each.name: given.get(each.name, InputSettings()) for each in found.inputs}
    for name, _, shape in found.inputs:
        if shape is None and inputs[name].shape is None:
            raise EngineryError(
                f"The model does not state the shape of its input '{name}'.",
                f"Give inputs.{name}.shape, without the batch, or a constant for it in source.pin.",
            )
    if found.is_ssd:
        # The engine takes pixels as they are, and NCHW unless the config says otherwise.
        ((name, asked),) = inputs.items()
        inputs[name] = asked.model_copy(update={"layout": asked.layout or "nchw", "range": None})
    declared = [as_tensor(each) for each in found.inputs]
    plan = plan_inputs(declared, settings.model_copy(update={"inputs": inputs}), "nhwc")
    if not found.is_ssd:
        return plan
    pixels = Preprocess(color="gray" if plan.native[0].shape[3] == 1 else "rgb")
    return replace(plan, engine=(plan.engine[0].model_copy(update={"preprocess": pixels}),))


def as_converted(plan: InputPlan) -> tuple[Input, ...]:
    """The inputs as tf2onnx leaves them: it can make NHWC into NCHW, with no Transpose left behind."""
    return tuple(
        engine.model_copy(update={"dtype": native.dtype})
        if (native.layout, engine.layout) == ("nhwc", "nchw")
        else native
        for native, engine in zip(plan.native, plan.engine, strict=True)
    )
