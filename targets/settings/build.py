"""These settings say how a target's engines are built, and how its machine is reached."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator, model_validator

from converters.data.entry import Part
from converters.settings.base import Bytes, Choice, InputPath, Many, Seconds, Settings, locate_python
from converters.settings.precision import Accuracy
from targets.platform import Platform

TacticSource = Literal["cublas", "cublas_lt", "cudnn", "edge_mask_convolutions", "jit_convolutions"]
Word = Annotated[str, Field(min_length=1, pattern=r"^[^\x00-\x1f]*$")]


class BuilderOptions(Settings):
    workspace: Bytes | None = None
    """The builder's scratch memory, such as `2GiB`. By default it is sized from the device's free memory."""
    workspace_max: Bytes | None = None
    """How far a retry may raise the workspace. Default: as far as the device's free memory allows."""
    tactic_sources: Many[Choice[TacticSource]] | None = None
    """The libraries whose kernels TensorRT may use; `[]` for none. Default: the release's own choice."""
    optimization_level: int | None = Field(None, ge=0, le=5)
    """How long the builder searches for fast kernels, from 0 (least) to 5. It needs TensorRT 8.6 or later,
    but on 8.5 any level up to 2 times only the likeliest kernels."""
    version_compatible: bool = False
    """Lets later TensorRT versions load the engine. It needs TensorRT 8.6 or later."""
    hardware_compatibility: Choice[Literal["ampere_plus", "same_compute_capability"]] | None = None
    """Lets other GPUs run the engine. `ampere_plus` needs TensorRT 8.6, the other 10.9."""
    tf32: bool = True
    """Lets FP32 layers multiply in TF32, on GPUs that have it."""
    plugins: Many[Word] = ()
    """Plugin libraries, by their paths on the machine that builds."""
    plugin_files: Many[InputPath] = ()
    """Plugin libraries on this machine, compiled for the target. They travel in the kit."""

    @model_validator(mode="after")
    def _workspace_within_its_limit(self) -> "BuilderOptions":
        if self.workspace and self.workspace_max and self.workspace > self.workspace_max:
            raise ValueError("workspace is larger than workspace_max")
        return self


class Transport(Settings):
    python: Word | None = None
    """The interpreter that has TensorRT: here, or on the `ssh` host, or in the `docker` image."""
    ssh: Word | None = None
    """The host to build on, as your own OpenSSH client names it, such as `me@orin`."""
    ssh_config: InputPath | None = None
    """An OpenSSH config file to use in place of `~/.ssh/config`."""
    remote_folder: Word = "~/.cache"
    """Where on the `ssh` host the folder `enginery` is kept, with the files that were sent before."""
    docker: Word | None = None
    """The Docker image to build in. It must have TensorRT."""
    docker_options: Many[Word] | None = None
    """Options of `docker run`. Default: `[--runtime, nvidia]` on a Jetson or DRIVE, else `[--gpus, all]`."""
    gpu: NonNegativeInt | None = None
    """The GPU's number, on a machine with several."""
    local: bool | None = None
    """Whether to build with Enginery's own interpreter. By default it does so for RTX, and where no board is
    named and the installed `tensorrt` is the target's version."""
    timeout: Seconds = 7200
    """How long one build may take, in seconds or with a unit, such as `30m`."""

    @field_validator("ssh", "docker", "python")
    @classmethod
    def _not_an_option(cls, value: str | None) -> str | None:
        if value and value.startswith("-"):
            raise ValueError("it starts with '-', so it would be taken for an option")
        return value

    @field_validator("ssh", "docker")
    @classmethod
    def _one_word(cls, value: str | None) -> str | None:
        if value and " " in value:
            raise ValueError("give the name alone; options belong in ~/.ssh/config or docker_options")
        return value

    @model_validator(mode="before")
    @classmethod
    def _python_beside_the_config(cls, value: Any, info: ValidationInfo) -> Any:
        is_here = isinstance(value, dict) and not (value.get("ssh") or value.get("docker"))
        if is_here and isinstance(value.get("python"), str):
            return value | {"python": locate_python(value["python"], info)}
        return value


class KitSettings(Settings):
    platform: Platform
    builder: BuilderOptions = BuilderOptions()
    accuracy: Accuracy = Accuracy()
    data: InputPath | None = None
    """Samples to record for the check on the device. Without them, inputs are generated."""
    part: Part = "train"
    """The part of `data` to record."""
