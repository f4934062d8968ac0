"""Asks a real TensorRT builder whether it builds each graph of a folder. See check_agreement.py.

    python build_verdicts.py FOLDER VERDICTS.json [--module NAME] [--build SET...] [--seconds S] [--run]

It needs only TensorRT and numpy. Graphs are built in worker processes, so a crash is one graph's verdict.
Every graph is parsed first, which takes no GPU time. Then those that parsed are built, the sets of --build in
their order, until --seconds are spent. VERDICTS.json is written after each step, and a rerun goes on from it.
With --run, a graph that has a `.npz` of inputs and outputs beside it is also run on the GPU and compared.
"""

import argparse
import ctypes
import importlib
import json
import os
import queue
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

SECONDS_A_GRAPH = 120
_CUBLAS_AND_LT = 0b11


class Judge:
    def __init__(self, module: str, tactic_sources: int) -> None:
        self.trt = trt = importlib.import_module(module)
        self.rtx = module == "tensorrt_rtx"
        self.tactic_sources, self.timings = tactic_sources, b""
        self.errors: list[str] = []
        errors = self.errors

        class Log(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message[:400])

        self.logger = Log()
        if not self.rtx:
            trt.init_libnvinfer_plugins(self.logger, "")
        self.builder = trt.Builder(self.logger)

    def verdict(self, graph: Path, batch: int, build: bool, run: bool) -> dict[str, Any]:
        """`built` is None for a graph that parsed, and was not given to the builder."""
        self.errors.clear()
        network = self.builder.create_network(int(int(self.trt.__version__.split(".")[0]) in (7, 8, 9)))
        parser = self.trt.OnnxParser(network, self.logger)
        if not parser.parse_from_file(str(graph)):
            self.errors.extend(str(parser.get_error(index))[:400] for index in range(parser.num_errors))
            return {"built": False, "log": self.errors[-4:]}
        if not build:
            return {"built": None}
        engine = self._build(network, batch)
        verdict: dict[str, Any] = {"built": engine is not None, "log": self.errors[-4:]}
        if engine is not None and run and graph.with_suffix(".npz").exists():
            try:
                verdict["error"] = self._run(engine, dict(np.load(graph.with_suffix(".npz"))))
            except Exception as error:  # it must not be taken for a crash of the builder
                verdict["error"] = repr(error)
        return verdict

    def _build(self, network: Any, batch: int) -> Any:
        trt, builder = self.trt, self.builder
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if -1 in (shape := list(tensor.shape)):
                small, large = (
                    [size if size >= 0 else 224 if axis else count for axis, size in enumerate(shape)]
                    for count in (1, batch)
                )
                profile.set_shape(tensor.name, small, large, large)
        config.add_optimization_profile(profile)
        if self.rtx:
            return builder.build_serialized_network(network, config)
        config.set_tactic_sources(self.tactic_sources)
        config.clear_flag(trt.BuilderFlag.TF32)
        if any("QUANTIZE" in str(layer.type) for layer in network):
            config.set_flag(trt.BuilderFlag.INT8)
        timings = config.create_timing_cache(self.timings)
        config.set_timing_cache(timings, False)
        self.errors.clear()  # 8.5 cannot read back some of its own entries
        engine = builder.build_serialized_network(network, config)
        self.timings = bytes(timings.serialize())
        return engine

    def _run(self, serialized: Any, arrays: dict[str, np.ndarray]) -> float | str:
        """The largest difference from the recorded outputs, as a share of their largest value."""
        cuda, pointer, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p, ctypes.c_size_t
        runtime = self.trt.Runtime(self.logger)
        engine = runtime.deserialize_cuda_engine(serialized)
        context = engine.create_execution_context()
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        outputs = [name for name in names if engine.get_tensor_mode(name).name == "OUTPUT"]
        host, device = {}, {}
        for name in sorted(names, key=outputs.__contains__):
            kind = engine.get_tensor_dtype(name).name.lower()
            host[name] = np.array(
                arrays[name], {"float": "float32", "half": "float16"}.get(kind, kind), order="C"
            )
            if name not in outputs:
                context.set_input_shape(name, host[name].shape)
            elif (shape := tuple(context.get_tensor_shape(name))) != host[name].shape:
                return "not run" if -1 in shape else f"shape {shape}, not {host[name].shape}"
            device[name] = pointer()
            cuda.cuMemAlloc_v2(ctypes.byref(device[name]), size(host[name].nbytes + 256))
            if name not in outputs:
                cuda.cuMemcpyHtoD_v2(device[name], pointer(host[name].ctypes.data), size(host[name].nbytes))
            context.set_tensor_address(name, device[name].value)
        if not context.execute_async_v3(0) or cuda.cuCtxSynchronize():
            return "failed to run"
        worst = 0.0
        for name in outputs:
            got = np.zeros_like(host[name])
            cuda.cuMemcpyDtoH_v2(pointer(got.ctypes.data), device[name], size(got.nbytes))
            finite = np.isfinite(host[name])
            wanted, found = (
                host[name][finite].astype(float),
                np.nan_to_num(got[finite].astype(float), nan=1e30),
            )
            worst = max(
                worst, np.abs(wanted - found).max(initial=0) / max(np.abs(wanted).max(initial=0), 1e-6)
            )
        return float(worst)


def _work(args: argparse.Namespace) -> None:
    """Answers each line with a line. TensorRT prints too, so the answers get a channel of their own."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    judge = Judge(args.module, 0 if args.no_cublas else _CUBLAS_AND_LT)
    for line in sys.stdin:
        name, batch, build = json.loads(line)
        print(json.dumps(judge.verdict(args.folder / f"{name}.onnx", batch, build, args.run)), file=answers)


def _drain(cases: "queue.SimpleQueue[Any]", verdicts: dict[str, Any], deadline: float) -> None:
    """Feeds one worker, and replaces it when it dies. A graph that ran out of time gets no verdict."""
    command = [sys.executable, *sys.argv, "--worker"]
    while not cases.empty() and time.monotonic() < deadline:
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
        ) as worker:
            assert worker.stdin and worker.stdout
            try:
                while (left := min(deadline - time.monotonic(), SECONDS_A_GRAPH)) > 0:
                    case = cases.get_nowait()
                    print(json.dumps(case), file=worker.stdin, flush=True)
                    if not select.select([worker.stdout], [], [], left)[0]:
                        break
                    answer = worker.stdout.readline()
                    verdicts[case[0]] = json.loads(answer) if answer else {"built": False, "crashed": True}
                    if not answer or verdicts[case[0]].get("error") == "failed to run":
                        break
            except queue.Empty:
                return
            finally:
                worker.kill()


def _ask(cases: list[tuple[str, int, bool]], verdicts: dict[str, Any], workers: int, deadline: float) -> None:
    pending: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for case in cases:
        pending.put(case)
    with ThreadPoolExecutor(workers) as pool:
        for job in [pool.submit(_drain, pending, verdicts, deadline) for _ in range(workers)]:
            job.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("verdicts", type=Path, help="graphs that it already holds are not built again")
    parser.add_argument("--module", default="tensorrt")
    parser.add_argument("--workers", type=int, default=2, help="they share one GPU's time")
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument(
        "--build", nargs="*", default=[""], metavar="SET", help="default: all; none: only parse"
    )
    parser.add_argument("--no-cublas", action="store_true", help="faster, but some matrix products fail")
    parser.add_argument("--run", action="store_true")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return _work(args)
    verdicts = json.loads(args.verdicts.read_text()) if args.verdicts.exists() else {}
    batches = json.loads((args.folder / "cases.json").read_text())
    deadline = time.monotonic() + args.seconds
    for group in (None, *args.build):
        if group is None:
            names = [name for name in batches if name not in verdicts]
        else:
            parsed = (name for name in batches if name in verdicts and verdicts[name]["built"] is None)
            names = [name for name in parsed if name.startswith(group)]
        _ask([(name, batches[name], group is not None) for name in names], verdicts, args.workers, deadline)
        args.verdicts.write_text(json.dumps(verdicts, indent=1, sort_keys=True))
    built = [verdict["built"] for verdict in verdicts.values()]
    print(
        f"{len(batches)} graphs: {built.count(True)} built, {built.count(False)} refused, "
        f"{built.count(None)} only parsed"
    )


if __name__ == "__main__":
    main()
