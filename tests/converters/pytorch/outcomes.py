"""Tries many checkpoints and signatures in one PyTorch process, and prints what became of each."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from converters.errors import EngineryError
from converters.pytorch.calling import Flat
from converters.pytorch.factory import build_network
from converters.pytorch.programs import Program
from converters.pytorch.unpickling import load_file
from converters.pytorch.weights import load_weights


def loaded(folder, file, key=None, ignored=()):
    network = built(folder, "Classifier")
    warnings = load_weights(network, load_file(folder / file, "source.weights", False), file, key, ignored)
    truth = np.load(folder / "truth.npz")
    right = np.allclose(network.eval()(torch.from_numpy(truth["x"])).detach(), truth["y"], atol=1e-5)
    return " ".join(["right" if right else "other weights", *warnings])


def built(folder, factory, args=None):
    return build_network(str(folder / "nets.py"), "nets", [str(folder)], factory, args or {})


def called(folder, factory, inputs, outputs=None):
    flat = Flat(built(folder, factory), inputs, outputs).eval()
    if factory != "Encoder":
        flat(torch.zeros(1, 3, 32, 32))
    return f"{flat.keywords} -> {flat.names}"


def program(folder, file):
    return Program(folder / file, False)


def types(folder, file):
    network = program(folder, file)
    return f"{network.inputs[0].dtype} -> {network(torch.ones(2, 3)).dtype}"


def outcome(folder, function, *arguments):
    try:
        return str(globals()[function](folder, *arguments))
    except EngineryError as error:
        return str(error)


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    print(json.dumps([outcome(Path(sys.argv[1]), *case) for case in json.loads(sys.argv[2])]))
