"""This module reads and writes video files, with PyAV or else with OpenCV, which JetPack installs."""

import importlib
import sys
from fractions import Fraction
from pathlib import Path
from typing import Any, Iterator, Tuple

import numpy as np
from PIL import Image

from converters.errors import EngineryError

VIDEOS = (".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv")
_USUAL_RATE = 25
_TICKS = 60000  # a second; MPEG-4 takes no more than 65,535


class _PyAv:
    """It reads one video, and writes a copy of it in which each frame keeps its time."""

    def __init__(self, av: Any, path: Path) -> None:
        self._av, self._path, self._rate = av, path, Fraction(_USUAL_RATE)
        self._file: Any = None
        self._tick = -1

    def frames(self) -> Iterator[Tuple[np.ndarray, float]]:
        """Each frame, upright and in RGB, with its time in seconds."""
        try:
            # A file may be a playlist that names addresses.
            with self._av.open(str(self._path.absolute()), options={"protocol_whitelist": "file"}) as source:
                if not source.streams.video:
                    raise _unreadable(self._path, "it holds no video")
                stream = source.streams.video[0]
                self._rate = stream.guessed_rate or self._rate
                start = float((stream.start_time or 0) * stream.time_base)
                for number, frame in enumerate(source.decode(stream)):
                    pixels = np.rot90(
                        frame.to_ndarray(format="rgb24"), round(getattr(frame, "rotation", 0) / 90)
                    )
                    time = float(number / self._rate) if frame.time is None else frame.time - start
                    yield np.ascontiguousarray(pixels), time
        except self._av.error.FFmpegError as error:
            raise _unreadable(self._path, error.strerror) from error

    def write(self, path: Path, image: Image.Image, time: float) -> None:
        if self._file is None:
            self._file = self._av.open(str(path.absolute()), "w", format="mp4")
            codec = "libx264" if "libx264" in self._av.codecs_available else "mpeg4"
            options = {"preset": "veryfast", "crf": "20"} if codec == "libx264" else {"qmax": "4"}
            self._stream = self._file.add_stream(codec, self._rate, options=options)
            self._stream.width, self._stream.height = _even(image)
            self._stream.pix_fmt, self._stream.codec_context.time_base = "yuv420p", Fraction(1, _TICKS)
        frame = self._av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")
        self._tick = max(round(time * _TICKS), self._tick + 1)
        frame.pts, frame.time_base = self._tick, Fraction(1, _TICKS)
        self._file.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._file is not None:
            self._file.mux(self._stream.encode())
            self._file.close()


class _OpenCv:
    """It does the same at a constant frame rate."""

    def __init__(self, cv2: Any, path: Path) -> None:
        self._cv2, self._path, self._rate = cv2, path, _USUAL_RATE
        self._file: Any = None

    def frames(self) -> Iterator[Tuple[np.ndarray, float]]:
        source = self._cv2.VideoCapture(str(self._path.absolute()))
        try:
            self._rate, number = max(source.get(self._cv2.CAP_PROP_FPS), 0) or self._rate, 0
            while source.grab():
                yield self._cv2.cvtColor(source.retrieve()[1], self._cv2.COLOR_BGR2RGB), number / self._rate
                number += 1
            if not number:
                raise _unreadable(self._path, "OpenCV finds no frame in it")
        finally:
            source.release()

    def write(self, path: Path, image: Image.Image, time: float) -> None:
        if self._file is None:
            self._size, codec = _even(image), self._cv2.VideoWriter_fourcc(*"mp4v")
            self._file = self._cv2.VideoWriter(str(path.absolute()), codec, self._rate, self._size)
            if not self._file.isOpened():
                raise EngineryError(f"OpenCV cannot write a copy of {self._path}.", "Give --no-drawing.")
        self._file.write(self._cv2.cvtColor(np.asarray(image.resize(self._size)), self._cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        if self._file is not None:
            self._file.release()


def open_video(path: Path) -> Any:
    """An object with `frames`, and with `write` and `close` for the drawn copy."""
    for module, kind in (("av", _PyAv), ("cv2", _OpenCv)):
        try:
            return kind(importlib.import_module(module), path)
        except ImportError:
            continue
    raise EngineryError(
        f"{path} is a video, and neither PyAV nor OpenCV is installed.",
        f"Run `{sys.executable} -m pip install av`.",
    )


def _even(image: Image.Image) -> Tuple[int, int]:
    """Colour is stored for two rows and columns at a time."""
    return image.width + image.width % 2, image.height + image.height % 2


def _unreadable(path: Path, reason: str) -> EngineryError:
    return EngineryError(f"The video '{path}' cannot be read: {reason}.", "Replace it, or leave it out.")
