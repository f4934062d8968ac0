"""These records pass between our process and PyTorch's, so this module keeps to Python 3.8."""

from __future__ import annotations

from typing import Any, Dict, List, NamedTuple

from converters.pytorch.detection.messages import Detector, Reference

Arrays = List[Any]
"""NumPy's arrays, in the order of the network's inputs or outputs."""
Sizes = Dict[str, int]
"""The size of each dynamic axis."""


class Model(NamedTuple):
    """This says how to load the network. Most fields are the keys of `source`."""

    format: str
    """`factory`, `family`, or a kind of file."""
    name: str | None
    path: str | None
    module: str | None
    """That of the factory, or the family's loader."""
    roots: list[str]
    """The folders in which to search for `module`."""
    factory: str | None
    args: dict[str, Any]
    weights: str | None
    weights_key: str | None
    ignore_weights: list[str]
    allow_pickle: bool
    exporter: str
    trust_remote_code: bool = False
    size: tuple[int, int] | None = None
    """The picture's height and width, if `inputs` fixes them. Some networks are built for one size."""


class Loaded(NamedTuple):
    """This is a network, ready to export."""

    network: Any
    warnings: list[str]
    card: dict[str, Any] | None = None
    """The fields of a family's `ModelCard`, as JSON."""
    facts: dict[str, Any] | None = None
    """What the manifest is to say of where the weights came from."""


class Plan(NamedTuple):
    """This is one choice of dynamic axes to export with."""

    feeds: list[Arrays]
    """Those of the checks. The first two have the smallest and the largest shapes."""
    example: Arrays
    dynamic: list[dict[int, str]]
    """For each input, the names of its dynamic axes."""
    sizes: Sizes
    """Those of the example."""
    spans: dict[str, tuple[int, int]]


class Conversion(NamedTuple):
    """This is what an export reports."""

    plan: int
    graph: str
    exporter: str
    torch: str
    outputs: list[str]
    expected: dict[int, Arrays]
    """The network's own results, for each of the plan's feeds that it takes."""
    cuts: list[tuple[Sizes, Arrays]]
    """More of them, for the largest feed cut down to these sizes."""
    modules: list[str]
    fed_by: dict[str, str]
    """Each batch norm and dropout → the module that feeds it."""
    digests: dict[str, str]
    """A hash of each tensor that source.weights has not filled."""
    warnings: list[str]
    card: dict[str, Any] | None
    facts: dict[str, Any] | None
    detector: Detector | None = None
    """For a torchvision detector, what is to follow the graph, which holds its layers alone."""
    reference: Reference | None = None
