"""The specs say what a kit asks of the builder. Enginery writes them, and the builder reads them."""

from pathlib import Path
from typing import List, NamedTuple, Optional, Tuple

from converters.predictor.outputs import Limits, Rows

from .failure import Failure
from .files import BUILD_SPEC, CHECK_SPEC, read_json

Version = Tuple[int, ...]

GENERATED = "generated inputs"


class Profile(NamedTuple):
    """A profile holds the shapes of one dynamic input."""

    name: str
    min: List[int]
    opt: List[int]
    max: List[int]


class Constraint(NamedTuple):
    """A constraint names a node that must compute in a higher precision than the rest."""

    node: str
    outputs: List[str]
    precision: str


class BuildSpec(NamedTuple):
    rtx: bool
    tensorrt: Optional[str]
    compute_capability: Optional[str]
    shared_memory: bool
    precision: str
    typed: bool
    int8: Optional[str]
    profiles: List[Profile]
    constraints: List[Constraint]
    dla: Optional[int]
    gpu_fallback: bool
    plugins: List[str]
    kit_plugins: List[str]
    workspace: Optional[int]
    workspace_max: Optional[int]
    tactic_sources: Optional[List[str]]
    optimization_level: Optional[int]
    version_compatible: bool
    hardware_compatibility: Optional[str]
    tf32: bool


class Run(NamedTuple):
    """A run is one recorded inference: the files of its inputs and of the graph's outputs, by tensor name."""

    inputs: dict
    outputs: dict


class CheckSpec(NamedTuple):
    runs: List[Run]
    uncompared: Optional[str]
    """Why the runs have no outputs to compare, if they have none."""
    timed_shapes: dict
    batch: int
    limits: Limits
    score_threshold: Optional[float]
    """Set for a graph with NMS in it, whose outputs are compared as sets of detections."""
    rows: List[Rows]
    inputs: str = "the recorded inputs"
    """What the runs' inputs are, in words."""


def read_build_spec(kit: Path) -> BuildSpec:
    spec = BuildSpec(**read_json(kit / BUILD_SPEC))
    return spec._replace(
        profiles=[Profile(**entry) for entry in spec.profiles],  # type: ignore[arg-type]
        constraints=[Constraint(**entry) for entry in spec.constraints],  # type: ignore[arg-type]
    )


def read_check_spec(kit: Path) -> CheckSpec:
    fields = read_json(kit / CHECK_SPEC)
    fields.update(runs=[Run(**run) for run in fields["runs"]], limits=Limits(**fields["limits"]))
    fields.update(rows=[Rows(**rows) for rows in fields.get("rows", ())])
    return CheckSpec(**fields)


def parse_version(text: str) -> Version:
    return tuple(int(part) for part in text.split(".") if part.isdigit())


# What RTX has of the classic API is that of this release.
RTX_API = (11, 0)

# The first release that has each tactic source, and the first that no longer has it.
TACTIC_SOURCES = {
    "cublas": ((7, 2), (11,)),
    "cublas_lt": ((7, 2), (11,)),
    "cudnn": ((8, 0), (11,)),
    "edge_mask_convolutions": ((8, 4), (99,)),
    "jit_convolutions": ((8, 5), (99,)),
}


def prunes_tactics(spec: BuildSpec) -> bool:
    """Whether to time only the likeliest kernels. Before the levels, 8.5 had a flag for that."""
    return spec.optimization_level is not None and spec.optimization_level <= 2


def require_support(spec: BuildSpec, version: Version) -> None:
    """Refuses a setting that this release doesn't have. A version such as `8` stands for its last release."""
    padded = (*version, 99, 99)
    level = spec.hardware_compatibility
    compatible_since = (8, 6) if level == "ampere_plus" else (10, 9)
    for setting, used, first in (
        ("tactic_sources", spec.tactic_sources is not None, (7, 2)),
        (
            "optimization_level",
            spec.optimization_level is not None,
            (8, 5) if prunes_tactics(spec) else (8, 6),
        ),
        ("version_compatible", spec.version_compatible, (8, 6)),
        (f"hardware_compatibility: {level}", level is not None, compatible_since),
    ):
        if used and padded < first:
            cause = f"'{setting}' needs TensorRT {first[0]}.{first[1]} or later."
            raise Failure(cause, "Remove it from this target.")
    valid = [name for name, (first, gone) in TACTIC_SOURCES.items() if first <= padded < gone]
    for source in spec.tactic_sources or ():
        if source not in valid:
            raise Failure(
                f"This TensorRT has no tactic source '{source}'.",
                f"In tactic_sources, choose from: {', '.join(valid)}.",
            )
