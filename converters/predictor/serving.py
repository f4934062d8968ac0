"""This program runs an engine for another process, here or on another machine, over its standard streams.

A message is a line of JSON, followed by the bytes of the arrays that it lists. Photos come already
resized, and as bytes, which are a quarter of the floats that the engine takes.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import IO, Any, Dict, List, Optional, Sequence, Tuple

import numpy as np

from converters.errors import EngineryError

from .folder import BuildFolder, Engine
from .runner import Arrays
from .streaming import EngineBackend

MARK = b"enginery-predictor\n"
"""The replies begin after this, since a login shell may print a greeting."""

Message = Tuple[Dict[str, Any], List[Arrays]]


def send(stream: IO[bytes], header: Dict[str, Any], groups: Sequence[Arrays] = ()) -> None:
    listed = [[(name, array.dtype.str, array.shape) for name, array in group.items()] for group in groups]
    stream.write(json.dumps([header, listed]).encode() + b"\n")
    for group in groups:
        for array in group.values():
            stream.write(array.tobytes())
    stream.flush()


def receive(stream: IO[bytes]) -> Optional[Message]:
    """None once the other side has gone."""
    try:
        header, listed = json.loads(stream.readline().decode())
        return header, [
            {name: _array(stream, dtype, shape) for name, dtype, shape in group} for group in listed
        ]
    except ValueError:
        return None


def _array(stream: IO[bytes], dtype: str, shape: List[int]) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(stream.read(size)), dtype).reshape(shape)


def serve(folder: Path) -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--gpu", help="the GPU's number in nvidia-smi, where there are several")
    gpu = arguments.parse_args().gpu
    if gpu is not None:
        os.environ.update(CUDA_VISIBLE_DEVICES=gpu, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # TensorRT and plugins print
    replies.write(MARK)
    try:
        _answer(BuildFolder(folder), sys.stdin.buffer, replies)
    except EngineryError as error:
        send(replies, {"cause": error.cause, "fix": error.fix})


def _answer(folder: BuildFolder, requests: IO[bytes], replies: IO[bytes]) -> None:
    asked = json.loads(requests.readline().decode())[0]
    feed = folder.feed(asked["batch"], asked["size"])
    feed = feed._replace(preprocessing=feed.preprocessing._replace(resize="stretch"))
    path, tensorrt, device = asked["engine"]
    backend = EngineBackend(folder, feed, Engine(folder.path / path, tensorrt, device), asked["plugins"])
    send(replies, {"where": backend.where})
    for header, photos in iter(lambda: receive(requests), None):
        for index, photo in enumerate(photos):
            backend.stage(index, photo["pixels"])
        backend.submit(len(photos), header["score"])
        send(replies, {}, backend.collect())
    backend.close()


if __name__ == "__main__":
    serve(Path(__file__).absolute().parent.parent)
