"""The identities that Enginery 0.1.0 would have given a kit, which are all that its imports recorded."""

import hashlib
import json
from pathlib import Path

from targets.kit.identity import kit_contents, spec_values
from targets.kit.script import files

_BUILDER = {
    "builder/__init__.py": "0865ab210cb7f2d7596ec2739a95c03f8215501eaf89d35dc12d63d236389762",
    "builder/agreement.py": "a3ff06dccc96dfca17c3649b37d6053a29cc06c3b9bdc64b02f3e795e944a3d5",
    "builder/calibration.py": "47bafd3009b2ff0079717ab36b6b27806c2a124eea1b7e863d6873299a7d92a1",
    "builder/check.py": "c23d4688b60e01c9a12ad5837b46e936b53f04a933d721dd64f3502823205598",
    "builder/configure.py": "78136ab7f9895db1f40cf6017fd4fb8be68a718a3d0c2938cb00e441cc0668cf",
    "builder/constraints.py": "9c4c846d93f056219a0b1cd47c9ef535ea2cefd52af9f1beaca75b3d31c9ef36",
    "builder/cuda.py": "0a89422ded898b5c116663f3065ca7c9fdeff8255ace47212141d562ab6c30b2",
    "builder/engine.py": "d5b3cdb7b9960e014529fec47fb7b62d148e5ca1ab11fbdb46157098135995ec",
    "builder/execution.py": "2904e985941e1c681f87b43fb1c00055d62e236cfc1593031078386fa5b6e18b",
    "builder/failure.py": "7dff975b85b22e57d71d6516cc4bfb8f3a998af57d3ac2d630167da3097a233e",
    "builder/files.py": "0f862ffa29c49bdea5490b7fdf2910e8c0ba57ead6aa8f03dbb8d769eb33a844",
    "builder/layers.py": "cbc92013227a60c60617454751450f60f85b721c7f8acd25d6d23997d8e0d476",
    "builder/log.py": "f20fa681db5fa27d8d2ed1ab836ce72d5262745f0551b30fe1c260101eb45949",
    "builder/machine.py": "60561bab6409ca1249cd84b3bf99eff2a705eee477a345e960ed751e16072aa0",
    "builder/main.py": "ee43e7cc245c25997f9871d58e5a55abf04124ebc99c3d945c20c2f55aa5386f",
    "builder/rows.py": "8c7225b048cdd9ca222dd4efbc0cc0452b0d08ca32ad967d93b67468667b6709",
    "builder/spec.py": "dce293334ad707f4c88a2bcd678ce71ab9a067f1cf71c7724e0389bcf055b740",
    "builder/supervision.py": "c4e6a305b540b30f2c962e3f2980980575b1b680bfa29573e4e389167e902712",
    "builder/workspace.py": "65fbbdb89f8840fc6237e3fc6437c3a8406eb4f58c7386c6e0fc6d0c62701e4e",
    "build.py": "83bcfbaa0d8e2b952422c8ce4ce35d3915967c0927783a702365d37a9fbee5ee",
}


def first_release_identities(kit: Path) -> tuple[str, str]:
    """Those of the engine and of the check, with that release's builder and its way of writing the specs."""
    hashes = {name: digest for name, digest in kit_contents(kit).items() if not name.startswith("builder/")}
    for name, values in zip((files.BUILD_SPEC, files.CHECK_SPEC), spec_values(kit), strict=True):
        hashes[name] = hashlib.sha256(json.dumps(values, indent=1).encode() + b"\n").hexdigest()
    hashes |= _BUILDER
    return files.engine_identity(hashes, files.FIRST_CHECKER), files.check_identity(hashes)
