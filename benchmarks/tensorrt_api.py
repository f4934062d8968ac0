"""Checks every TensorRT name that the builder uses against NVIDIA's own releases.

    python benchmarks/tensorrt_api.py CLONE [--classic PYTHON]

CLONE is a clone of github.com/NVIDIA/TensorRT with its release branches, for the versions that have no
wheel of bindings. PYTHON is an interpreter that has TensorRT 8.5. Needs pip's index and gcc.
Rewrites the table that the tests hold the builder to, and fails if a name is missing.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.targets.kit.api_names import names_used  # noqa: E402

TABLE = ROOT / "tests/targets/kit/tensorrt_api.json"
HEADERS = ("7.0", "7.1", "7.2")
BINDING_SOURCES = ("8.0", "8.2", "8.4")
WHEELS = ("8.6.1", "10.0.1", "10.1.0", "10.3.0", "10.7.0", "10.9.0.34", "10.13.3.9", "10.16.1.11")
WHEELS += ("11.0.0.114", "11.4.0.106")

_ASK = """
import functools, importlib, json, sys
trt = importlib.import_module(sys.argv[1])
def has(name):
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), trt) is not None
print(json.dumps([name for name in json.load(sys.stdin) if has(name)]))
"""

# Python names that are not the C++ name in snake case.
_IN_CPP = {
    "Builder.build_engine": "buildEngineWithConfig",
    "Builder.create_network": "createNetworkV2",
    "ICudaEngine.get_binding_dtype": "getBindingDataType",
    "ICudaEngine.get_binding_shape": "getBindingDimensions",
    "IExecutionContext.execute_async_v2": "enqueueV2",
    "IExecutionContext.get_binding_shape": "getBindingDimensions",
    "IExecutionContext.set_binding_shape": "setBindingDimensions",
    "IOptimizationProfile.set_shape": "setDimensions",
    "ITensor.dtype": "getType",
    "ITensor.shape": "getDimensions",
    "Logger.VERBOSE": "kVERBOSE",
    "OnnxParser": "IParser",
    "float16": "kHALF",
    "float32": "kFLOAT",
}


def in_module(python: str, module: str, names: set[str], environment: dict[str, str]) -> list[str]:
    command, asked = [python, "-c", _ASK, module], json.dumps(sorted(names))
    return json.loads(subprocess.check_output(command, input=asked, text=True, env=os.environ | environment))


def in_wheel(version: str, names: set[str]) -> list[str]:
    """The bindings load without the gigabytes of libraries behind them, if empty ones stand in."""
    package = "tensorrt-bindings" if version.startswith("8.") else "tensorrt-cu12-bindings"
    with tempfile.TemporaryDirectory() as folder:
        install = ["install", "-q", "--no-deps", "--no-compile", "--target", folder, f"{package}=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
        bindings = next(Path(folder).glob("tensorrt_bindings/tensorrt*.so"))
        undefined = subprocess.check_output(["nm", "-D", "-u", bindings], text=True)
        stubs = "".join(f"void {name}() {{}}\n" for name in re.findall(r" U ((?!_?Py)\w+)$", undefined, re.M))
        for library in set(re.findall(rb"libnv\w+\.so\.\d+", bindings.read_bytes())):
            compile_ = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/{library.decode()}"]
            subprocess.run(compile_, input=stubs, text=True, check=True)
        paths = {"PYTHONPATH": folder, "LD_LIBRARY_PATH": folder}
        return in_module(sys.executable, "tensorrt_bindings", names, paths)


def _sources(clone: Path, release: str, folder: str, pattern: str) -> str:
    git = ["git", "-C", str(clone)]
    refs = subprocess.check_output([*git, "for-each-ref", "--format=%(refname)"], text=True).split()
    branch = next(ref for ref in refs if ref.endswith(f"/release/{release}"))
    paths = subprocess.check_output([*git, "ls-tree", "-r", "--name-only", branch, folder], text=True).split()
    wanted = [f"{branch}:{path}" for path in paths if re.search(pattern, path)]
    text = subprocess.check_output([*git, "show", *wanted], text=True, errors="replace")
    return re.sub(r"//.*", "", text)


def in_binding_sources(clone: Path, release: str, names: set[str]) -> list[str]:
    text = _sources(clone, release, "python/src", r"\.cpp$")
    members = set(re.findall(r'\bm\.(?:def|attr)\(\s*"(\w+)"', text))
    for block in re.split(r"py::(?:class|enum)_<", text)[1:]:
        owner, *inside = re.findall(r'"(\w+)"', block)
        members |= {owner, *(f"{owner}.{name}" for name in inside)}
    # A logger inherits the severities.
    members |= {name.replace("Severity.", "Logger.") for name in members}
    return sorted(names & members)


def in_headers(clone: Path, release: str, names: set[str]) -> list[str]:
    text = _sources(clone, release, "include", r"NvInfer.*\.h$|NvOnnxParser\.h$")
    bodies = dict(re.findall(r"^(?:enum )?class (\w+)[^;{]*\{(.*?)^\};", text, re.M | re.S))

    def declared(name: str) -> bool:
        owner, _, member = name.rpartition(".")
        owner = _IN_CPP.get(owner, owner)
        scope = (bodies.get(owner) or bodies.get("I" + owner, "")) if owner else text
        spelling = _IN_CPP.get(name, member).replace("num_", "nb_").replace("_", "_?")
        return bool(re.search(rf"\b(get|set|k|I)?{spelling}\b", scope, re.I))

    return sorted(filter(declared, names))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clone", type=Path)
    parser.add_argument("--classic", metavar="PYTHON")
    options = parser.parse_args()
    found = {release: in_headers(options.clone, release, names_used(release)) for release in HEADERS}
    found |= {r: in_binding_sources(options.clone, r, names_used(r)) for r in BINDING_SOURCES}
    if options.classic:
        found["8.5"] = in_module(options.classic, "tensorrt", names_used("8.5"), {})
    else:
        found["8.5"] = in_binding_sources(options.clone, "8.5", names_used("8.5"))
    found |= {release: in_wheel(release, names_used(release)) for release in WHEELS}
    missing = {release: sorted(names_used(release) - set(names)) for release, names in found.items()}
    for release, names in found.items():
        print(f"{release:12} {len(names)} names found; missing: {', '.join(missing[release]) or 'none'}")
    table = {name: [r for r in found if name in found[r]] for name in sorted(set().union(*found.values()))}
    rows = (f" {json.dumps(name)}: {json.dumps(' '.join(releases))}" for name, releases in table.items())
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    return int(any(missing.values()))


if __name__ == "__main__":
    sys.exit(main())
