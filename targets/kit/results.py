"""These are the two records that a kit's builder writes."""

from typing import Literal

from pydantic import Field

from converters.records import Record


class Device(Record):
    name: str
    compute_capability: str
    memory: int
    shared_memory: bool
    cuda: str
    """The newest CUDA that its driver supports."""


class Layer(Record):
    name: str
    type: str
    precision: str


class Binding(Record):
    name: str
    dtype: str
    shape: tuple[int, ...]


class Measured(Record):
    """These figures may differ between two builds of one kit."""

    seconds: float
    bytes: int
    workspaces: tuple[int, ...]
    """Every size that was tried. The last one sufficed."""
    workspace_needed: int | None
    timing_cache_used: bool
    layers: tuple[Layer, ...]
    """As the build's log lists them."""


class EngineRecord(Record):
    """This is engine.json, which describes a built engine."""

    format: Literal[1]
    identity: str
    """The `engine_identity` of the kit that built it."""
    sha256: str
    tensorrt: str
    device: Device | None
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    off_dla: tuple[str, ...]
    warnings: tuple[str, ...]
    measured: Measured


class CheckRecord(Record):
    """This is check.json, which says how an engine did on its device."""

    format: Literal[1] = 1
    identity: str
    """The `check_identity` of the kit that ran it."""
    engine: str
    """The SHA-256 of the engine that was checked."""
    status: Literal["passed", "failed", "not_run"]
    detail: str
    precision: str | None = None
    tensorrt: str | None = None
    device: Device | None = None
    figures: dict[str, float] = Field(default_factory=dict)
    batch: int | None = None
    latency_ms: dict[Literal["median", "p99"], float] | None = None
    throughput: float | None = None
    """Samples a second."""
    memory: dict[Literal["activations", "total"], int] | None = None
    layers: tuple[Layer, ...] = ()
    off_dla: tuple[str, ...] = ()
