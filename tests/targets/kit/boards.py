"""Stands up an interpreter that has the fake TensorRT and the fake GPU, and runs kits."""

import json
import shlex
import sys
from pathlib import Path

from targets.build import run_kit
from targets.settings.build import Transport

FAKE = Path(__file__).with_name("fake")


class FakeBoard:
    def __init__(self, folder, release="8.5", **world):
        self.python, self._world = folder / "fake-python", folder / "world.json"
        version = ".".join([*release.split("."), "3", "1"][:4])
        self._fixed = {"release": release, "version": version, "bus": f"fake-{folder.name}"}
        self.set(**world)
        variables = f"FAKE_WORLD={shlex.quote(str(self._world))} PYTHONPATH={shlex.quote(str(FAKE))}"
        self.python.write_text(f'#!/bin/sh\n{variables} exec {shlex.quote(sys.executable)} "$@"\n')
        self.python.chmod(0o755)

    def set(self, **world):
        self._world.write_text(json.dumps(self._fixed | world))

    def transport(self, **settings):
        return Transport(python=str(self.python), **settings)

    @property
    def calls(self):
        """Each call of the driver that concerns memory, with the bytes that it copied."""
        lines = Path(f"{self._world}.calls").read_text().splitlines()
        return [(name, int(size)) for name, size in map(str.split, lines)]

    @property
    def builds(self):
        """What each call of the builder was configured with."""
        record = Path(f"{self._world}.builds")
        return [json.loads(line) for line in record.read_text().splitlines()] if record.exists() else []


def build(kit, transport=None, out="out", **more):
    """Returns the folder of results. The timing cache lies beside the kit."""
    folder = kit.parent / out
    folder.mkdir(exist_ok=True)
    run_kit(kit, transport or Transport(), folder, kit.parent / "timing.cache", **more)
    return folder
