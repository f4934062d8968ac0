"""This module loads frozen graphs, SavedModels and TF1 checkpoints.

A TF2 SavedModel is loaded as TensorFlow Serving does it, as a graph and a checkpoint. Rebuilding its Python
objects would take several times as long, and needs the libraries that they came from.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf import saved_model_pb2

from converters.errors import EngineryError, suggest
from converters.frontends.files import truncated
from converters.tensorflow.messages import Request
from converters.tensorflow.wiring import GraphDef, every_node, short_name
from converters.tensorflow.worker.graph_index import pruned
from converters.tensorflow.worker.network import Network, Runner, first_line, foreign_weights

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")

_DEFAULT_SIGNATURE = "serving_default"
_TF1_GENERIC_KEY = "inputs"


def _frozen_graph(request: Request) -> Network:
    path = request.graph
    graph_def = _parsed(path, tf.compat.v1.GraphDef, "a frozen graph")
    names = {node.name for node in graph_def.node}
    if not names or not all(node.op for node in graph_def.node):
        raise _not_a(path, "a frozen graph")
    variable = next((node for node in graph_def.node if node.op in VARIABLES), None)
    if variable:
        raise EngineryError(
            f"'{path.name}' is not frozen: '{variable.name}' is a variable with no value.",
            "Give the checkpoint's .meta file or a SavedModel.",
        )
    _modernise(graph_def)
    wanted = [name.split(":")[0] for name in request.outputs]
    if wanted and names.issuperset(wanted):
        # What lies behind the outputs may be an operation that this TensorFlow cannot even import.
        with suppress(EngineryError):
            return Network(graph_def, Runner(graph_def))
        graph_def = pruned(graph_def, wanted)
    return Network(graph_def, Runner(graph_def))


def _checkpoint(request: Request) -> Network:
    assert request.weights
    meta_graph = _parsed(request.graph, tf.compat.v1.MetaGraphDef, "a checkpoint's graph")
    _modernise(meta_graph.graph_def)
    return Network(
        meta_graph.graph_def, _restored(meta_graph.graph_def, meta_graph.saver_def, request.weights)
    )


def _saved_model(request: Request) -> Network:
    saved_model = _parsed(request.graph, saved_model_pb2.SavedModel, "a SavedModel")
    meta_graph = _tagged(saved_model.meta_graphs, request.tags)
    graph_def, saver = meta_graph.graph_def, meta_graph.saver_def
    signature = _signature(meta_graph, request.signature)
    inputs, outputs = (_tensors(signature, side) for side in ("inputs", "outputs"))
    if meta_graph.HasField("object_graph_def"):
        # Its functions for training and saving are most of the file.
        restoring = [saver.restore_op_name] if saver.restore_op_name else []
        graph_def = pruned(graph_def, [*inputs.values(), *outputs.values(), *restoring])
    elif _TF1_GENERIC_KEY in inputs:
        inputs = {short_name(inputs[_TF1_GENERIC_KEY]): inputs[_TF1_GENERIC_KEY], **inputs}
    _modernise(graph_def)
    if not any(node.op in VARIABLES for node in graph_def.node):
        return Network(graph_def, Runner(graph_def), inputs, outputs)
    if request.weights is None:
        raise EngineryError(
            "The SavedModel has variables, but its `variables` folder is missing or empty.",
            "Copy the whole folder of the SavedModel, not saved_model.pb alone.",
        )
    return Network(graph_def, _restored(graph_def, saver, request.weights), inputs, outputs)


LOADERS = {"frozen_graph": _frozen_graph, "checkpoint": _checkpoint, "saved_model": _saved_model}


def _parsed(path: Path, kind: Any, title: str) -> Any:
    data = path.read_bytes()
    if path.suffix != ".pbtxt":
        with suppress(message.DecodeError):
            return kind.FromString(data)
    try:
        return text_format.Parse(data.decode(), kind())
    except UnicodeDecodeError as error:
        raise _not_a(path, title) from error
    except text_format.ParseError as error:
        raise EngineryError(
            f"'{path.name}' is truncated, or is not {title}: {first_line(error)}", "Check the file."
        ) from error


def _not_a(path: Path, title: str) -> EngineryError:
    return EngineryError(
        f"'{path.name}' is not {title}.",
        "A SavedModel's file must be called saved_model.pb, and a checkpoint's graph must end in .meta.",
    )


def _modernise(graph_def: GraphDef) -> None:
    """Clears the trainer's devices, and mends what old tools left of variables when they froze a graph."""
    frozen = not any(node.op in VARIABLES for node in graph_def.node)
    for node in every_node(graph_def):
        node.device = ""
        if frozen and node.op in ("RefSwitch", "RefEnter", "AssignSub", "AssignAdd"):
            node.op = node.op.replace("Ref", "").replace("Assign", "")
            node.attr.pop("use_locking", None)
        if frozen:
            node.attr.pop("_class", None)


def _tagged(meta_graphs: Sequence[Any], tags: Sequence[str] | None) -> Any:
    by_tags = {tuple(sorted(each.meta_info_def.tags)): each for each in meta_graphs}
    wanted = ("serve",) if tags is None else tuple(sorted(tags))
    if wanted in by_tags:
        return by_tags[wanted]
    if tags is None and len(by_tags) == 1:
        return meta_graphs[0]
    known = ", ".join(f"[{', '.join(each)}]" for each in by_tags) or "none"
    raise EngineryError(
        f"The SavedModel has no graph with the tags [{', '.join(wanted)}]. Its sets of tags: {known}.",
        "Give one of them in source.tags.",
    )


def _signature(meta_graph: Any, name: str | None) -> Any:
    """None for a TF1 graph with no signature, whose ends can still be found or named."""
    names = sorted(key for key in meta_graph.signature_def if not key.startswith("__"))
    if name is None and names:
        name = _DEFAULT_SIGNATURE if _DEFAULT_SIGNATURE in names or len(names) > 1 else names[0]
    if name is None and not meta_graph.HasField("object_graph_def"):
        return None
    if not names:
        raise EngineryError(
            "The SavedModel has no signature.",
            "Save it again with `tf.saved_model.save(..., signatures=...)`, or Keras's `model.export`.",
        )
    if name not in names:
        raise EngineryError(
            f"The SavedModel has no signature '{name}'.",
            f"Set source.signature. {suggest(name or '', names)}",
        )
    return meta_graph.signature_def[name]


def _tensors(signature: Any, side: str) -> dict[str, str]:
    declared = getattr(signature, side, {})
    for key in sorted(declared):
        if not declared[key].name:
            raise EngineryError(
                f"'{key}', one of the signature's {side}, is sparse or ragged.",
                "Export it as a dense tensor.",
            )
    return {key: declared[key].name for key in sorted(declared)}


def _restored(graph_def: GraphDef, saver: Any, prefix: Path) -> Runner:
    if not saver.restore_op_name:
        raise EngineryError(
            "The graph has no saver, so nothing says which variable each weight belongs to.",
            "Write it with tf.train.Saver.save.",
        )
    runner = Runner(graph_def)
    try:
        runner.run({saver.filename_tensor_name: str(prefix)}, [saver.restore_op_name])
    except (tf.errors.OutOfRangeError, tf.errors.DataLossError) as error:
        shards = [file for file in prefix.parent.iterdir() if file.name.startswith(f"{prefix.name}.data-")]
        if isinstance(error, tf.errors.OutOfRangeError) and len(shards) == 1:
            raise truncated(shards[0], "its index lists weights beyond that") from error
        raise EngineryError(
            f"The checkpoint '{prefix.name}' is truncated or damaged: {first_line(error)}", "Copy it again."
        ) from error
    except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError) as error:
        raise foreign_weights(prefix.name, first_line(error)) from error
    return runner
