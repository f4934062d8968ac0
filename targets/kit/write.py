"""A kit holds the graph, the recorded runs, and the builder that turns them into a checked engine."""

import shutil
from pathlib import Path

from converters.findings import Findings
from targets.kit.identity import runs_identity, source_identity
from targets.kit.modules import PREDICTOR, with_imports
from targets.kit.recording import record_runs, why_unjudged
from targets.kit.script import files, main
from targets.kit.script.spec import BuildSpec
from targets.kit.specs import build_spec, input_files
from targets.kit.trtexec import trtexec_gaps, trtexec_line
from targets.platform import Platform
from targets.settings.build import KitSettings

_SCRIPT = Path(main.__file__).parent
_FOLDERS = {_SCRIPT: files.SCRIPT, PREDICTOR: f"{files.SCRIPT}/predictor"}
# Of the predictor it takes what the script imports. The rest would need Pillow.
_BUILDER = {
    f"{_FOLDERS[module.parent]}/{module.name}": module for module in with_imports(_SCRIPT.glob("*.py"))
}
# A change to these checks an engine again, and does not rebuild it.
_CHECKER = [f"{files.SCRIPT}/check.py"] + [
    name for name in _BUILDER if "/predictor/" in name and not name.endswith("/cuda.py")
]

_LAUNCHER = f'''#!/usr/bin/env python3
"""Builds this kit's engine and checks it. `python3 build.py --help` lists the options."""

import sys
from pathlib import Path

sys.dont_write_bytecode = True

from {files.SCRIPT}.main import main

sys.exit(main(Path(__file__).resolve().parent))
'''

_README = """# {precision} engine for {target}

Copy this folder to the machine that has the GPU, and run there:

    python3 build.py

It needs Python 3.6 or later, numpy, and the module `{module}`. It builds `result/model.engine`, runs it on
the inputs in `recorded/`, and compares the outputs with the graph's. These are {inputs}.
The exit status is 0 unless the build or that check fails. Then copy the folder back, and complete the build:

    enginery import FOLDER

## With NVIDIA's tool instead

    {trtexec}

That engine is not checked, and cannot be imported.{gaps}
"""


def write_kit(prepared: Path, settings: KitSettings, out: Path, for_release: bool = False) -> Findings:
    """A kit `for_release` builds the same engine, and holds none of the samples."""
    spec = build_spec(prepared, settings.platform, settings.builder)
    for name, source in input_files(prepared, settings.builder).items():
        (out / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, out / name)
    files.write_json(out / files.BUILD_SPEC, spec)
    check = record_runs(prepared, settings, out, for_release)
    files.write_json(out / files.CHECK_SPEC, check)
    _copy_builder(out)
    (out / files.README).write_bytes(_readme(spec, settings.platform, check.inputs).encode())
    names = sorted(path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file())
    hashes = {name: files.sha256(out / name) for name in names}
    files.write_json(out / files.CONTENTS, {"format": files.FORMAT, "checker": _CHECKER, "files": hashes})
    findings = Findings(facts={"trtexec": trtexec_line(spec), "checked_on": check.inputs})
    findings.facts |= {"source_identity": source_identity(out), "runs_identity": runs_identity(out)}
    if for_release and (reason := why_unjudged(check, out)):
        findings.warnings.append(f"The release's kit cannot judge its engine's outputs: {reason}.")
    return findings


def _copy_builder(kit: Path) -> None:
    """The predictor goes inside the builder, whose files the check's identity covers."""
    (kit / files.SCRIPT / "predictor").mkdir(parents=True, exist_ok=True)
    for name, module in _BUILDER.items():
        source = module.read_bytes()
        (kit / name).write_bytes(source.replace(b"from converters.predictor.", b"from .predictor."))
    (kit / files.LAUNCHER).write_bytes(_LAUNCHER.encode())


def _readme(spec: BuildSpec, platform: Platform, inputs: str) -> str:
    return _README.format(
        precision=spec.precision.upper(),
        target=" on ".join(filter(None, (platform.title, platform.board))),
        module="tensorrt_rtx" if spec.rtx else "tensorrt",
        inputs=inputs,
        trtexec=trtexec_line(spec),
        gaps="".join(f"\n{gap}" for gap in trtexec_gaps(spec)),
    )
