"""These settings say where a model comes from, and how it is exported."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from converters.errors import EngineryError
from converters.families.names import is_published
from converters.settings.base import Choice, FreeForm, InputPath, Many, Settings, config_folder, locate_python
from converters.settings.shapes import AxisName, InputSettings, Span


class Source(Settings):
    """The trained model. A bare path or name stands for `{path: ...}` or `{name: ...}`."""

    path: InputPath | None = None
    """The model's file or folder, or the Python file that holds `factory`."""
    name: str | None = None
    """A published model, in place of `path`: `timm:NAME`, `hf:REPO` or `torchvision:NAME`. The first two may
    end in `@REVISION`: a branch, a tag or a commit."""
    weights: InputPath | None = None
    """The weights, where they lie apart: a `.caffemodel`, or the file that goes with a PyTorch factory, a
    TensorFlow `.meta` or a Keras `.json`."""
    framework: Choice[Literal["caffe", "tensorflow", "pytorch", "onnx", "ultralytics"]] | None = None
    """The framework that saved the model. By default it is inferred from the files."""
    python: Annotated[str, AfterValidator(locate_python)] | None = None
    """The interpreter that exports the model, if the model needs an environment of its own."""
    depends: Many[InputPath] = ()
    """A change to these files or folders redoes the export. Those that the model's code reads are found
    without being listed."""

    converter: Choice[Literal["enginery", "caffe2onnx"]] = "enginery"
    """Caffe: the importer that reads the model. caffe2onnx runs in the `python` environment."""
    layers: Many[InputPath] = ()
    """Caffe: Python files that register your own layers. Keras: Python files that define them."""
    ignore_fields: Many[str] = ()
    """Caffe: fields that a fork of Caffe added, and that you know to have no effect on the result."""

    tags: Many[str] | None = None
    """TensorFlow: the tags that select one graph of a SavedModel."""
    signature: str | None = None
    """TensorFlow: the name of the SavedModel's signature to export."""
    pin: dict[str, FreeForm] = Field(default_factory=dict)
    """TensorFlow: placeholders to replace with constants, such as a training switch."""
    repair_ssd: bool = True
    """TensorFlow and ONNX: gives an Object Detection API SSD a static input and one batched head."""

    module: str | None = None
    """PyTorch: an importable module that holds `factory`, in place of `path`."""
    factory: str | None = None
    """PyTorch: the function or class that makes the network."""
    args: dict[str, FreeForm] = Field(default_factory=dict)
    """PyTorch: the factory's keyword arguments. timm: those of `create_model`. transformers: keys of the
    model's config."""
    weights_key: str | None = None
    """PyTorch: the checkpoint's entry that holds the weights, such as `ema`. Default: the one that fits."""
    ignore_weights: Many[str] = ()
    """Saved PyTorch tensors or Caffe layers to skip, because the network lacks them, such as `aux_head.*`."""
    random_weights: bool = False
    """PyTorch: accepts a factory's untrained weights, as for timing an architecture."""
    exporter: Choice[Literal["auto", "trace", "dynamo"]] = "auto"
    """PyTorch: `auto` traces, and turns to `dynamo` (torch.export) where a trace can't be trusted."""
    allow_pickle: bool = False
    """PyTorch, and Keras Lambda layers: lets the file run arbitrary code. Only for files that you trust."""
    trust_remote_code: bool = False
    """transformers: runs the Python code that comes with the model. Only for models that you trust."""

    @model_validator(mode="before")
    @classmethod
    def _find_path(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str) and is_published(value):
            return {"name": value}
        if not isinstance(value, dict):
            return value if isinstance(value, Source) else {"path": value}
        if isinstance(value.get("module"), str) and not value.get("path"):
            # A module beside the config is found from whichever folder the build is run.
            place = value["module"].replace(".", "/")
            for file in (f"{place}/__init__.py", f"{place}.py"):
                if (config_folder(info) / file).is_file():
                    return value | {"path": file}
        return value

    @property
    def file(self) -> Path:
        """`path`, for the sources that must have one."""
        if self.path is None:
            raise EngineryError("source.path is missing.", "Name the model's file in it.")
        return self.path


class ExportSettings(Settings):
    source: Source
    """The trained model. A bare path or name stands for `{path: ...}` or `{name: ...}`."""
    inputs: dict[str, InputSettings] = Field(default_factory=dict)
    """Describes the model's inputs, by name. It is needed only for what the model's file doesn't say."""
    outputs: Many[str] | None = None
    """The tensors that the engine gives. By default they are the model's own outputs."""
    batch: Span = Span()
    """The batch sizes that the engine accepts. Give one number, or `{min, opt, max}`."""
    axes: dict[AxisName, Span] = Field(default_factory=dict)
    """The sizes of dynamic axes other than the batch, by name. Give each one number, or `{min, opt, max}`."""
