"""Some of a model's inputs have a batch axis. Others, such as a threshold, serve a whole batch."""

from converters.graph.interface import BATCH, Input, Interface


def is_batched(spec: Input, interface: Interface) -> bool:
    return bool(spec.shape) and spec.shape[0] == _batch_axis(interface)


def fixed_batch(interface: Interface) -> int | None:
    leading = _batch_axis(interface)
    return leading if isinstance(leading, int) else None


def _batch_axis(interface: Interface) -> int | str:
    leading = [spec.shape[0] for spec in interface.inputs if spec.shape]
    return BATCH if BATCH in leading or not leading else leading[0]
