"""This bundle is a model repository that `tritonserver --model-repository` serves."""

import shlex
from pathlib import Path

from google.protobuf.text_encoding import CEscape

from converters.errors import EngineryError
from converters.graph.interface import BATCH, Tensor
from targets.bundles.deployment import Bundle, Deployment
from targets.bundles.labels import LABELS, text_file
from targets.kit.specs import plugin_names

_TYPES = {
    "float32": "FP32",
    "float64": "FP32",  # TensorRT has no doubles
    "float16": "FP16",
    "bfloat16": "BF16",
    "int64": "INT64",
    "int32": "INT32",
    "int8": "INT8",
    "uint8": "UINT8",
    "bool": "BOOL",
}


def plan_triton(deployment: Deployment) -> Bundle:
    settings, interface, options = deployment.settings, deployment.interface, deployment.settings.model.triton
    batched = _batches(deployment)
    _require_bindings(deployment)
    lines = [f"# Start the server with {option}" for option in _server_options(deployment)]
    lines += [
        f"name: {_quoted(settings.name)}",
        'platform: "tensorrt_plan"',
        f"max_batch_size: {interface.batch.max if batched else 0}",
    ]
    for tensor in interface.inputs:
        lines += _block("input", _fields(deployment, tensor, batched))
    for output in interface.outputs:
        labelled = [f"label_filename: {_quoted(LABELS)}"] * deployment.is_class_vector(output)
        lines += _block("output", _fields(deployment, output, batched) + labelled)
    instances = ["kind: KIND_GPU", f"count: {options.instances}"]
    if deployment.prepared.dla is not None:
        instances.append(f"secondary_devices {{ kind: KIND_NVDLA device_id: {deployment.prepared.dla} }}")
    lines += _block("instance_group", instances)
    if batched:
        lines += _block("dynamic_batching", [f"max_queue_delay_microseconds: {options.queue_delay_us}"])
    files: dict[str, bytes | Path] = {"config.pbtxt": text_file(lines)}
    if deployment.labels:
        files[LABELS] = text_file(deployment.labels)
    files |= {library.name: library for library in settings.builder.plugin_files}
    in_repository = {f"{settings.name}/{name}": content for name, content in files.items()}
    return Bundle(in_repository, f"{settings.name}/{options.version}/model.plan", deployment.unused_labels())


def _require_bindings(deployment: Deployment) -> None:
    """The backend has bfloat16 from 24.06, on TensorRT 10.1, and sizes that depend on data from 23.09."""
    interface, platform = deployment.interface, deployment.settings.platform
    for tensor in (*interface.inputs, *interface.outputs):
        if not tensor.shape:
            problem = "it has no axis"
        elif tensor.dtype not in _TYPES or (tensor.dtype == "bfloat16" and not platform.at_least("10.1")):
            problem = f"that release has no {tensor.dtype}"
        elif not platform.at_least("8.6") and deployment.is_sized_by_data(tensor):
            problem = f"its shape {list(tensor.shape)} has a size that depends on the data"
        else:
            continue
        raise EngineryError(
            f"Triton cannot serve '{tensor.name}' on {platform.title}: {problem}.",
            "Leave it out of the model's 'outputs', or give it a batch axis, a fixed size and a common type.",
        )


def _batches(deployment: Deployment) -> bool:
    """Triton forms batches of any size from 1 up, along the first axis of every tensor."""
    interface = deployment.interface
    first_axes = {tensor.shape[:1] for tensor in (*interface.inputs, *interface.outputs)}
    return first_axes == {(BATCH,)} and 1 == interface.batch.min < interface.batch.max


def _server_options(deployment: Deployment) -> list[str]:
    settings = deployment.settings
    carried = [f"<repository>/{settings.name}/{Path(name).name}" for name in plugin_names(settings.builder)]
    libraries = [*settings.builder.plugins, *carried]
    if libraries and not settings.platform.at_least("8.5"):  # the option came with Triton 22.09
        return [f"LD_PRELOAD={shlex.quote(':'.join(libraries))}"]
    options = [f"plugins={_quoted(';'.join(libraries))}"] if libraries else []
    options += ["version-compatible=true"] * settings.builder.version_compatible
    return [f"--backend-config=tensorrt,{option}" for option in options]


def _fields(deployment: Deployment, tensor: Tensor, batched: bool) -> list[str]:
    narrowed = tensor.dtype == "int64" and not deployment.settings.platform.at_least("9")
    kind = _TYPES["int32" if narrowed else tensor.dtype]
    spans = [deployment.span(dim) for dim in tensor.shape[batched:]]
    dims = [span.max if span and span.min == span.max else -1 for span in spans]
    fields = [f"name: {_quoted(tensor.name)}", f"data_type: TYPE_{kind}", f"dims: {dims or [1]}"]
    return fields if dims else [*fields, "reshape { shape: [] }"]  # Triton has no empty dims


def _block(name: str, fields: list[str]) -> list[str]:
    return [f"{name} {{", *(f"  {field}" for field in fields), "}"]


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
