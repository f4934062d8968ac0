"""This is the trtexec command that builds a kit's engine, in the flags of the target's release."""

import math
import shlex

from targets.kit.script import files
from targets.kit.script.spec import RTX_API, TACTIC_SOURCES, BuildSpec, Constraint, Version, parse_version

_DEFAULT_WORKSPACE_MIB = 1024


def trtexec_line(spec: BuildSpec) -> str:
    version = RTX_API if spec.rtx else (*parse_version(spec.tensorrt or ""), 0)
    program = "tensorrt_rtx" if spec.rtx else "trtexec"
    flags = [flag for part in (_shapes, _precision, _tuning, _device) for flag in part(spec, version)]
    return shlex.join([program, f"--onnx={files.MODEL}", f"--saveEngine={files.ENGINE}", *flags])


def trtexec_gaps(spec: BuildSpec) -> list[str]:
    """What the line cannot say, or trtexec doesn't guard against."""
    gaps = []
    if spec.int8 == "cache":
        gaps.append("If trtexec rejects the cache, it calibrates on random data and says nothing.")
    if spec.constraints and not _names_layers(spec, parse_version(spec.tensorrt or "")):
        count = len(spec.constraints)
        gaps.append(f"This trtexec cannot keep the {count} chosen layers in a higher precision.")
    elif free := [kept.node for kept in spec.constraints if _is_left_out(kept, spec)]:
        gaps.append(f"trtexec may run {', '.join(free)} in FP16.")
    return gaps


def _shapes(spec: BuildSpec, version: Version) -> list[str]:
    words = ["--explicitBatch"] if version < (8,) else []
    for size in ("min", "opt", "max") if spec.profiles else ():
        shapes = (f"{_quoted(each.name)}:{'x'.join(map(str, getattr(each, size)))}" for each in spec.profiles)
        words.append(f"--{size}Shapes={','.join(shapes)}")
    return words


def _quoted(name: str) -> str:
    """trtexec itself needs to see the quotes around a name with a colon."""
    return f"'{name}'" if ":" in name else name


def _names_layers(spec: BuildSpec, version: Version) -> bool:
    return version >= (8, 4) and not any("," in kept.node for kept in spec.constraints)


def _is_left_out(kept: Constraint, spec: BuildSpec) -> bool:
    """An NMS plugin cannot obey, since trtexec gives all its outputs one type and some are integers."""
    return spec.int8 == "cache" and len(kept.outputs) > 1


def _precision(spec: BuildSpec, version: Version) -> list[str]:
    words = ["--noTF32"] if not spec.tf32 and version >= (7, 1) else []
    if spec.typed:
        return words + (["--stronglyTyped"] if (10,) <= version < (11,) else [])
    words += ["--fp16"] * (spec.precision != "fp32")
    words += ["--int8"] * (spec.precision == "int8" or spec.int8 is not None)
    if spec.int8 == "cache":
        words.append(f"--calib={files.CALIBRATION}")
    named = [kept for kept in spec.constraints if not _is_left_out(kept, spec)]
    if named and _names_layers(spec, version):
        # trtexec has no second try, so it only prefers. But 8.5 must obey to build a cache's float layers.
        words.append(f"--precisionConstraints={'obey' if spec.int8 == 'cache' else 'prefer'}")
        layers = ",".join(f"{_quoted(kept.node)}:{kept.precision}" for kept in named)
        words += [f"--layerPrecisions={layers}", f"--layerOutputTypes={layers}"]
    return words


def _tuning(spec: BuildSpec, version: Version) -> list[str]:
    words = []
    mib = math.ceil((spec.workspace or 0) / 2**20)
    if version < (8, 4):  # whose default of 16 MiB is too small for most networks
        words.append(f"--workspace={mib or _DEFAULT_WORKSPACE_MIB}")
    elif mib:
        words.append(f"--memPoolSize=workspace:{mib}")
    if version >= (8,) and not spec.rtx:
        words.append(f"--timingCacheFile={files.TIMING_CACHE}")
    if spec.tactic_sources is not None:
        words.append(_tactic_sources(spec.tactic_sources, version))
    if spec.optimization_level is not None:
        words.append(
            f"--builderOptimizationLevel={spec.optimization_level}" if version >= (8, 6) else "--heuristic"
        )
    if spec.version_compatible:
        words.append("--versionCompatible")
    if level := spec.hardware_compatibility:
        name = "ampere+" if level == "ampere_plus" else "sameComputeCapability"
        words.append(f"--hardwareCompatibilityLevel={name}")
    return words


def _tactic_sources(chosen: list[str], version: Version) -> str:
    known = [name for name, (first, gone) in TACTIC_SOURCES.items() if first <= version < gone]
    spelt = (name.upper() if version >= (8,) else name.replace("_lt", "Lt") for name in known)
    signs = ("+" if name in chosen else "-" for name in known)
    return "--tacticSources=" + ",".join(map("".join, zip(signs, spelt, strict=True)))


def _device(spec: BuildSpec, version: Version) -> list[str]:
    flag = "--staticPlugins" if version >= (8, 6) else "--plugins"
    words = [f"{flag}={library}" for library in spec.plugins + spec.kit_plugins]
    if spec.dla is not None:
        words += [f"--useDLACore={spec.dla}"] + ["--allowGPUFallback"] * spec.gpu_fallback
        words += ["--adjustForDLA"] * (version >= (11, 4))
    if spec.rtx and spec.compute_capability:
        words.append(f"--computeCapabilities={spec.compute_capability.replace('.', '')}")
    return words
