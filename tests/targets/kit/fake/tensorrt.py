"""A FAKE classic TensorRT, for the paths that need a GPU or a release that cannot be installed.

It has only the names that the release really has (tensorrt_api.json), "builds" by copying the graph,
and runs it in ONNX Runtime. FAKE_WORLD names a JSON file that sets its version and its faults; what
the builder asked of it is appended to the file `<FAKE_WORLD>.builds`.
"""

import ctypes
import enum
import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from fake_cuda import FakeDriver

WORLD = json.loads(Path(os.environ["FAKE_WORLD"]).read_text())
__version__ = WORLD["version"]
_TABLE = json.loads((Path(__file__).parent.parent / "tensorrt_api.json").read_text())
_REAL = {name for name, releases in _TABLE.items() if WORLD["release"] in releases.split()}
_load = ctypes.CDLL
ctypes.CDLL = lambda name, **more: FakeDriver(WORLD) if name == "libcuda.so.1" else _load(name, **more)


def __getattr__(name):
    """Enumerations, with this release's members."""
    members = sorted(each.split(".")[1] for each in _REAL if each.startswith(name + "."))
    if not members:
        raise AttributeError(name)
    return globals().setdefault(name, enum.IntEnum(name, members, start=0))


class _Strict:
    def __getattribute__(self, name):
        qualified = f"{type(self).__name__}.{name}"
        if qualified in _TABLE and qualified not in _REAL:
            raise AttributeError(qualified)
        return object.__getattribute__(self, name)


DataType = enum.Enum("DataType", {"FLOAT": 1, "HALF": 10, "INT32": 6, "INT64": 7})
float32, float16 = DataType.FLOAT, DataType.HALF
ILogger = IInt8EntropyCalibrator = IInt8EntropyCalibrator2 = IInt8MinMaxCalibrator = IAlgorithmSelector = (
    object
)


class Logger:
    WARNING, VERBOSE = 2, 4

    def __init__(self, severity):
        pass

    def log(self, severity, message):
        level = ("INTERNAL_ERROR", "ERROR", "WARNING", "INFO", "VERBOSE")[severity]
        os.write(2, f"[TensorRT] {level}: {message}\n".encode())


def init_libnvinfer_plugins(logger, namespace):
    pass


class ITensor(_Strict):
    def __init__(self, name, kind=1, shape=(), is_output=False):
        self.name, self.dtype, self.shape, self.is_network_output = name, DataType(kind), shape, is_output


class ILayer(_Strict):
    def __init__(self, name, inputs, outputs):
        self.name, self.type, self.precision, self.output_types = name, None, None, []
        self.get_input, self.num_inputs = inputs.__getitem__, len(inputs)
        self.get_output, self.num_outputs = outputs.__getitem__, len(outputs)

    def set_output_type(self, index, kind):
        self.output_types.append(kind.name)


class INetworkDefinition(_Strict):
    def fill(self, content):
        import onnx

        graph = onnx.load_from_string(content).graph
        self.content = content
        inputs, outputs = ([_tensor(value) for value in values] for values in (graph.input, graph.output))
        self.io = [[vars(t) | {"dtype": t.dtype.value} for t in side] for side in (inputs, outputs)]
        self.layers = []
        for node in graph.node:  # like the real parser, it makes a nameless helper layer for some nodes
            sources = [ITensor(name) for name in node.input]
            if node.op_type == "GlobalAveragePool":
                helper = [ITensor("(Unnamed Layer* 2) [Shuffle]_output")]
                self.layers.append(ILayer("(Unnamed Layer* 2) [Shuffle]", sources, helper))
                sources = helper
            results = [ITensor(name, is_output=name in [t.name for t in outputs]) for name in node.output]
            self.layers.append(ILayer(node.name, sources, results))
            self.layers[-1].type = WORLD.get("layer_types", {}).get(node.name)
        self.get_layer, self.num_layers = self.layers.__getitem__, len(self.layers)
        self.get_input, self.num_inputs = inputs.__getitem__, len(inputs)
        self.get_output, self.num_outputs = outputs.__getitem__, len(outputs)
        return True


def _tensor(value):
    kind = value.type.tensor_type
    return ITensor(value.name, kind.elem_type, [dim.dim_value or -1 for dim in kind.shape.dim])


class OnnxParser(_Strict):
    def __init__(self, network, logger):
        self.parse, self.set_flag = network.fill, lambda flag: print("parser flag", flag.name)
        self.parse_from_file = lambda path: network.fill(Path(path).read_bytes())


class IOptimizationProfile(dict):
    def set_shape(self, name, *shapes):
        self[name] = shapes


class ITimingCache:
    def __init__(self, content):
        self.content = content

    def serialize(self):
        return self.content


class IBuilderConfig(_Strict):
    def __init__(self):
        self.flags = []
        self.create_timing_cache = lambda content: (
            None if b"file_format" in content else ITimingCache(content)
        )
        self.set_flag = lambda flag: self.flags.append(flag.name)
        self.get_flag = lambda flag: self.flags.count(flag.name) > self.flags.count("no " + flag.name)
        self.clear_flag = lambda flag: self.flags.append("no " + flag.name)
        self.can_run_on_DLA = lambda layer: layer.name != "pool"
        for setter in ("add_optimization_profile", "set_calibration_profile", "set_tactic_sources"):
            setattr(self, setter, lambda value, key=setter[4:]: setattr(self, key, value))

    def set_memory_pool_limit(self, pool, size):
        self.max_workspace_size = size

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timing_cache = cache
        return cache.content.startswith(b"ptrt") or set(cache.content) <= set(b"t")


class Builder(_Strict):
    num_DLA_cores = 2
    create_builder_config, create_optimization_profile = IBuilderConfig, IOptimizationProfile

    def __init__(self, logger):
        self._log = logger.log

    def create_network(self, flags):
        self._network_flags = flags
        return INetworkDefinition()

    def build_engine(self, network, config):
        plan = self._build(network, config)
        return plan and ICudaEngine(plan)

    def build_serialized_network(self, network, config):
        return self._build(network, config)

    def _build(self, network, config):
        asked = {key: value for key, value in vars(config).items() if not callable(value)}
        asked |= {"network_flags": self._network_flags, "pid": os.getpid(), "started": time.time()}
        kept = (layer for layer in network.layers if vars(layer)["precision"] or layer.output_types)
        asked["kept"] = {x.name: [x.precision and x.precision.name, *x.output_types] for x in kept}
        if calibrator := asked.get("int8_calibrator"):
            asked["cache"] = WORLD.get("cache") != "unread" and calibrator.read_calibration_cache().decode()
            if WORLD.get("cache") == "rejected":
                asked["batch"] = calibrator.get_batch(["image"])
        self._log(4, f"After concat removal: {WORLD.get('slow_layers', 0) + 1} layers")
        for _ in range(WORLD.get("slow_layers", 0)):  # each takes a minute
            config.timing_cache.content += b"t"
            time.monotonic = lambda earlier=time.monotonic: earlier() + 60
            self._log(4, "=============== Computing costs for ")
        if "timing_cache" in asked:
            config.timing_cache.content += b"t"
        if selector := asked.get("algorithm_selector"):
            asked["selected"] = {name: _selected(selector, name) for name in ("conv", "{ForeignNode[a...b]}")}
        with open(os.environ["FAKE_WORLD"] + ".builds", "a") as file:  # noqa: PTH123
            file.write(json.dumps(asked, default=str) + "\n")
        time.sleep(WORLD.get("build_seconds", 0))
        if WORLD.get("crash") == "build":
            os.kill(os.getpid(), signal.SIGSEGV)
        if (needed := WORLD.get("workspace", 0)) > asked["max_workspace_size"]:
            self._log(4, f"Skipping tactic 0 due to insufficient memory on requested size of {needed}.")
            self._log(
                1, "Could not find any implementation for node {ForeignNode[a]} due to insufficient workspace"
            )
            return None
        if WORLD.get("fails_on_dynamic_shapes"):
            self._log(2, "Skipping tactic 0 due to exception [myelinTensorSetMaskDimension] Called with")
            self._log(1, "Could not find any implementation for node {ForeignNode[a...b]}.")
            return None
        if WORLD.get("disobeys") and config.flags[-1].startswith("OBEY"):
            self._log(1, "Assertion !n->candidateRequirements.empty() failed. No supported formats for pool")
            return None
        layer = "Layer(Convolution): conv + relu, Tactic: 1, image[Half(3,8,8)] -> active[Half(4,8,8)]"
        self._log(4, f"Engine Layer Information:\n{layer}")
        return json.dumps({"io": network.io, "graph": network.content.hex()}).encode()


def _selected(selector, name):
    """Of three kernels: with an FP16 input, with an FP16 output, and with neither."""
    choices = [
        SimpleNamespace(get_algorithm_io_info=[SimpleNamespace(dtype=each) for each in types].__getitem__)
        for types in ((float16, float32), (float32, float16), (float32, DataType.INT32))
    ]
    return selector.select_algorithms(SimpleNamespace(name=name, num_inputs=1, num_outputs=1), choices)


class Runtime(_Strict):
    def __init__(self, logger):
        self.deserialize_cuda_engine = lambda plan: ICudaEngine(plan) if plan.startswith(b"{") else None


class ICudaEngine(_Strict):
    device_memory_size = device_memory_size_v2 = 4096

    def __init__(self, plan):
        self.serialize, self.plan = lambda: plan, json.loads(plan)
        inputs, outputs = self.plan["io"]
        tensors = dict(enumerate(inputs + outputs))
        self.tensors = tensors | {tensor["name"]: tensor for tensor in tensors.values()}
        self.num_bindings = self.num_io_tensors = len(tensors)
        self.get_binding_name = self.get_tensor_name = lambda key: self.tensors[key]["name"]
        self.get_binding_dtype = self.get_tensor_dtype = lambda key: DataType(self.tensors[key]["dtype"])
        self.get_binding_shape = lambda key: self.tensors[key]["shape"]
        self.binding_is_input = lambda key: self.tensors[key] in inputs
        self.get_tensor_mode = lambda key: 0 if self.tensors[key] in inputs else 1
        self.create_execution_context = lambda: IExecutionContext(self)
        self.create_engine_inspector = EngineInspector


class EngineInspector:
    execution_context = None

    def get_engine_information(self, form):
        known = "Channel major FP16 format where channel % 8 == 0"
        inputs = [{"Format/Datatype": known if self.execution_context else "N/A due to dynamic shapes"}]
        return json.dumps({"Layers": [{"Name": "inspected", "LayerType": "Convolution", "Inputs": inputs}]})


class IExecutionContext(_Strict):
    def __init__(self, engine):
        import onnxruntime

        time.monotonic = lambda: 50 * time.perf_counter()  # hurries the timing loop
        self._session = onnxruntime.InferenceSession(bytes.fromhex(engine.plan["graph"]))
        self._engine, self._addresses = engine, {}
        self._shapes = {tensor["name"]: tensor["shape"] for tensor in engine.plan["io"][0]}
        self.set_tensor_address = self._addresses.__setitem__
        self.set_input_shape = self.set_binding_shape = self._set_shape
        self.get_tensor_shape = self.get_binding_shape = self._shape
        self.execute_async_v3 = lambda stream: self._run(self._addresses)
        names = [engine.tensors[index]["name"] for index in range(len(engine.tensors) // 2)]
        self.execute_async_v2 = lambda addresses, stream: self._run(dict(zip(names, addresses, strict=True)))

    def _set_shape(self, key, shape):
        self._shapes[self._engine.tensors[key]["name"]] = shape
        return True

    def _shape(self, key):
        batch = next(iter(self._shapes.values()))[0]
        return [batch if dim < 0 else dim for dim in self._engine.tensors[key]["shape"]]

    def _run(self, addresses):
        if WORLD.get("crash") == "run":
            os.kill(os.getpid(), signal.SIGSEGV)
        feeds = {
            name: np.frombuffer(
                ctypes.string_at(addresses[name], 4 * int(np.prod(shape))), np.float32
            ).reshape(shape)
            for name, shape in self._shapes.items()
        }
        for output, result in zip(self._session.get_outputs(), self._session.run(None, feeds), strict=True):
            if WORLD.get("fault") == "first sample for all":
                result[:] = result[:1]
            if WORLD.get("fault") != "writes nothing":
                ctypes.memmove(addresses[output.name], result.ctypes.data, result.nbytes)
        return True
