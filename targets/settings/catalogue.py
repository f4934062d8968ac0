"""These are the catalogue's rows. The packaged tables and a config's `catalogue:` key have the same form."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from converters.settings.base import Bytes, Choice, Many, Settings
from converters.settings.precision import Precision
from targets.platform import USUAL_PRECISIONS

Version = Annotated[str, Field(pattern=r"^\d+(\.\d+){0,3}$")]


class Row(Settings):
    source: str = "your config"
    """Where the facts come from."""
    unverified: Many[str] = ()
    """The fields that no source of NVIDIA's confirms."""


class Board(Row):
    """A board, or a kind of machine."""

    like: Choice[str] | None = None
    """A board to take the other fields from, and whose releases this one runs."""
    aliases: Many[Choice[str]] = ()
    """Other names for it."""
    builder: Choice[Literal["tensorrt", "nvdla"]] = "tensorrt"
    """What builds for it. For `nvdla`, Enginery writes the compiler's input files and no engine."""
    soc: Choice[str] | None = None
    """The chip, by which releases say which boards they run on. Default: any release fits."""
    compute_capability: Version | None = None
    """Its GPU's CUDA compute capability, such as `8.7`."""
    dla_cores: NonNegativeInt = 0
    """How many DLA cores it has."""
    precisions: Many[Precision] = USUAL_PRECISIONS
    """The precisions that it computes in. FP8 follows from its compute capability."""
    memory: Bytes | None = None
    """The memory that the GPU can reach."""
    shared_memory: bool = False
    """Whether the CPU uses that memory too."""
    last_release: Choice[str] | None = None
    """The final release for a board that gets no more. A target that names none gets this one."""


class Release(Row):
    """A software release that brings a TensorRT with it."""

    tensorrt: Version
    """Its TensorRT version, with only the parts that all of its patches share, such as `8.5`."""
    deepstream: Version | None = None
    """The DeepStream that goes with it."""
    python: Version | None = None
    """The version of its system's Python."""
    socs: Many[Choice[str]] = ()
    """The chips that it runs on. Default: any."""
    shared_memory: bool = False
    """Whether all of its boards share their memory with the CPU."""
    covers_patches: bool = True
    """Whether the row also stands for later patch releases, up to the next row."""


class TensorrtVersion(Row):
    """What a TensorRT version, and those after it up to the next row, can take."""

    opset: Annotated[int, Field(ge=9)]
    """The highest ONNX opset that it reads."""
    dla: bool = False
    """Whether it builds for the DLA."""
    dla_boards: Many[Choice[str]] = ()
    """The only boards whose DLA it builds for. Default: all."""
    dla_from_patch: NonNegativeInt = 0
    """The first patch release that builds for the DLA."""
    operators: Many[str] = ()
    """ONNX operators that it has beyond those of the packaged table."""


class CatalogueAdditions(Settings):
    """Your own rows. One with the name of a packaged row replaces it."""

    boards: dict[Choice[str], Board] = Field(default_factory=dict)
    """Your own boards, by name. A row with the name of a packaged one replaces it."""
    releases: dict[Choice[str], Release] = Field(default_factory=dict)
    """Your own software releases, by name."""
    tensorrt: dict[Version, TensorrtVersion] = Field(default_factory=dict)
    """Your own TensorRT versions, by `major.minor`."""
