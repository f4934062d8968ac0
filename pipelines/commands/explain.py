"""`enginery explain LOG`: the cause and the fix of a trtexec, DeepStream or builder failure."""

import argparse
import sys
from pathlib import Path

from converters.errors import EngineryError
from converters.text import decode_text
from targets.explain.diagnose import error_lines, explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", nargs="?", default="-", help="the log's file; default: standard input")


def run(args: argparse.Namespace) -> int:
    """The status is 1 if the log holds nothing that is known."""
    log = _read(args.log)
    diagnoses = explain(log)
    for diagnosis in diagnoses:
        _quote(f"Line {diagnosis.number}: {diagnosis.line}")
        _quote(f"  Cause: {diagnosis.cause}\n  Fix: {diagnosis.fix}\n")
    if diagnoses:
        return 0
    errors = error_lines(log)
    if errors:
        print("Enginery doesn't know this error.")
    else:
        print("Enginery doesn't know: it found no error in this log.")
    for line in errors[:3]:
        _quote(f"  {line}")
    print("`enginery check MODEL.onnx --tensorrt VERSION` may find the cause in the model itself.")
    return 1


def _quote(text: str) -> None:
    """A log can hold characters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _read(name: str) -> str:
    if name == "-" and sys.stdin.isatty():
        raise EngineryError("There is no log to read.", "Name its file, or pipe it in.")
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise EngineryError(f"Cannot read '{name}': {error.strerror}.", "Name the log's file.") from error
    # A UTF-16 log that is cut or damaged decodes byte by byte, with a zero after each letter.
    return decode_text(data, name, stray_bytes=True).replace("\0", "")
