"""This module derives what the builder is asked to do from a prepared graph and its target."""

from pathlib import Path

from converters.errors import EngineryError
from converters.graph.interface import Interface, Size
from converters.settings.shapes import Span
from targets.kit.script import files
from targets.kit.script.failure import Failure
from targets.kit.script.spec import RTX_API, BuildSpec, Constraint, Profile, require_support
from targets.platform import Platform
from targets.prepared import Prepared
from targets.settings.build import BuilderOptions

PLUGINS = "plugins"
_SIZES: tuple[Size, ...] = ("min", "opt", "max")


def build_spec(prepared: Path, platform: Platform, options: BuilderOptions) -> BuildSpec:
    record = Prepared.read(prepared / "prepared.json")
    sources = options.tactic_sources
    spec = BuildSpec(
        rtx=platform.builder == "rtx",
        tensorrt=platform.tensorrt,
        compute_capability=platform.compute_capability,
        shared_memory=platform.shared_memory,
        precision=record.precision,
        typed=record.typed,
        int8=record.int8,
        profiles=_profiles(engine_interface(prepared)),
        constraints=_constraints(prepared / files.MODEL, record),
        dla=record.dla,
        gpu_fallback=record.gpu_fallback,
        plugins=list(options.plugins),
        kit_plugins=plugin_names(options),
        workspace=options.workspace,
        workspace_max=options.workspace_max,
        tactic_sources=None if sources is None else sorted(set(sources)),
        optimization_level=options.optimization_level,
        version_compatible=options.version_compatible,
        hardware_compatibility=options.hardware_compatibility,
        tf32=options.tf32,
    )
    _refuse_unsupported(spec, platform)
    return spec


def engine_interface(prepared: Path) -> Interface:
    """The graph's interface with the sizes that its engine takes. The DLA takes only one: the largest."""
    interface = Interface.beside(prepared / files.MODEL)
    if Prepared.read(prepared / "prepared.json").dla is None:
        return interface
    largest = {axis: Span.model_validate(span.max) for axis, span in interface.axes.items()}
    return interface.model_copy(update={"axes": largest})


def input_files(prepared: Path, options: BuilderOptions) -> dict[str, Path]:
    """The files that a builder reads, by their paths in a kit: the graph, the cache and the plugins."""
    names = (files.MODEL, files.MODEL + ".data", files.CALIBRATION)
    found = {name: prepared / name for name in names if (prepared / name).exists()}
    return found | dict(zip(plugin_names(options), options.plugin_files, strict=True))


def plugin_names(options: BuilderOptions) -> list[str]:
    """Where each of `plugin_files` lies in a kit or a bundle."""
    names = [f"{PLUGINS}/{path.name}" for path in options.plugin_files]
    for path, name in zip(options.plugin_files, names, strict=True):
        if not path.is_file():
            raise EngineryError(
                f"plugin_files names '{path}', which is not a file here.",
                "Correct the path. A library that is already on the board belongs under 'plugins'.",
            )
        if names.count(name) > 1:
            raise EngineryError(f"Two of plugin_files are called '{path.name}'.", "Rename one of them.")
    return names


def _profiles(interface: Interface) -> list[Profile]:
    return [
        Profile(spec.name, *(list(interface.shape_at(spec, size)) for size in _SIZES))
        for spec in interface.inputs
        if any(isinstance(dim, str) for dim in spec.shape)
    ]


def _constraints(model: Path, record: Prepared) -> list[Constraint]:
    """Gives each node's outputs too, since a parser may name a node's tensors but not its layers."""
    if not record.layer_precisions:
        return []
    from converters.graph.files import load_graph

    nodes = load_graph(model).graph.all_nodes()
    outputs = {node.name: [value.name for value in node.outputs if value.name] for node in nodes}
    return [
        Constraint(node, outputs.get(node, []), precision)
        for node, precision in sorted(record.layer_precisions.items())
    ]


def _refuse_unsupported(spec: BuildSpec, platform: Platform) -> None:
    if platform.builder == "nvdla":
        raise EngineryError("NVDLA takes a table of ranges, not an engine.", "Name a TensorRT target.")
    try:
        require_support(spec, RTX_API if spec.rtx else platform.version)
    except Failure as error:
        raise EngineryError(f"The target has {platform.title}. {error.cause}", error.fix) from error
    if spec.hardware_compatibility and platform.shared_memory:
        raise EngineryError(
            f"TensorRT offers no hardware_compatibility on {platform.board}.", "Remove it from this target."
        )
