"""Builds this kit's engine and checks it on this machine's GPU."""

import argparse
import os
import platform
import sys
import traceback
from functools import partial
from pathlib import Path

from converters.predictor.cuda import CudaError

from . import files
from .causes import CHECKING
from .check import check_engine
from .engine import build_engine
from .failure import CHECK_FAILED, FAILED, Failure
from .machine import find_machine
from .spec import read_build_spec, read_check_spec
from .supervision import LOCKS, hold_device, supervise


def main(kit: Path) -> int:
    options = _parser(kit).parse_args()
    if options.gpu is not None:
        os.environ.update(CUDA_VISIBLE_DEVICES=options.gpu, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    if platform.machine() == "aarch64":
        os.environ.setdefault("OPENBLAS_CORETYPE", "ARMV8")  # or numpy 1.19.5 crashes on import on a Jetson
    options.out.mkdir(parents=True, exist_ok=True)
    built = [] if options.check_only else [files.ENGINE_RECORD, files.ENGINE]
    for name in (files.FAILURE, files.CHECK_RECORD, *built):
        if (options.out / name).exists():
            (options.out / name).unlink()
    log = options.out / files.LOG
    return supervise(lambda: _reported(kit, options), log, options.timeout, options.lifeline)


def _parser(kit: Path) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=__doc__)
    add = arguments.add_argument
    add_seconds = partial(add, type=float, metavar="SECONDS")
    add_folder = partial(add, type=Path, metavar="FOLDER")
    add_folder("--out", default=kit / files.RESULT, help="the folder for the results and the timing cache")
    add("--check-only", action="store_true", help="check the engine that is in that folder")
    add("--gpu", help="the GPU's number in nvidia-smi, where there are several")
    add_seconds("--timeout", help="stop after this long")
    add_seconds("--lifeline", help="stop if standard input closes or is silent this long")
    add_folder("--locks", help=f"where builds take turns (default: {LOCKS}, with a GPU)")
    add("--verbose", action="store_true", help="print TensorRT's verbose log")
    return arguments


def _reported(kit: Path, options: argparse.Namespace) -> int:
    # A board's locale is often ASCII, which must not make a node's name fatal.
    sys.stdout = os.fdopen(1, "w", encoding="utf-8", errors="replace", buffering=1, closefd=False)
    sys.stderr = sys.stdout
    try:
        return _run(kit, options)
    except Failure as error:
        failure = error
    except CudaError as error:
        failure = Failure(f"The GPU cannot be used: {error}.", "Free its memory, or restart the device.")
    except Exception as error:
        traceback.print_exc()
        failure = Failure(f"The builder stopped with {type(error).__name__}: {error}")
    print(f"Failed: {failure.cause}" + (f"\nFix: {failure.fix}" if failure.fix else ""))
    files.write_json(options.out / files.FAILURE, {"cause": failure.cause, "fix": failure.fix})
    return FAILED


def _run(kit: Path, options: argparse.Namespace) -> int:
    hashes = files.contents(kit)
    files.verify(kit, hashes)
    spec = read_build_spec(kit)
    machine = find_machine(spec, kit, options.verbose)
    device = machine.gpu.name if machine.gpu else "no GPU"
    print(f"TensorRT{'-RTX' * spec.rtx} {machine.trt.__version__} on {device}")
    if machine.gpu or options.locks:
        hold_device(options.locks or Path(LOCKS), machine.gpu.bus if machine.gpu else "no-gpu")
    if machine.gpu:
        machine.gpu.open()
    if options.check_only:
        digest = files.sha256(options.out / files.ENGINE)
    else:
        identity = files.engine_identity(hashes, files.checker(kit))
        digest = build_engine(machine, spec, kit, options.out, identity)
        print(f"Built {options.out / files.ENGINE}")
    print(f"{CHECKING} on {read_check_spec(kit).inputs}")
    check = check_engine(machine, spec, kit, options.out, files.check_identity(hashes), digest)
    print(f"Check {check['status'].replace('_', ' ')}: {check['detail'] or check['figures']}")
    if "latency_ms" in check:
        print(f"Latency at batch {check['batch']}: {check['latency_ms']['median']} ms")
    return CHECK_FAILED if check["status"] == "failed" else 0
