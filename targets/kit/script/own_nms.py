"""TensorRT 8.5 needs this workaround for a model's own NMS when FP16 is allowed.

Its graph compiler, Myelin, fuses the layers around the NMS plugin, and may pass tensors between two fused
nodes in FP16 whatever their constraints say. Close scores then tie, and other boxes are kept.

Myelin can also fail on a range of batch sizes. The preview feature that TensorRT then suggests,
FASTER_DYNAMIC_SHAPES_0805, is no way out: its engines keep the wrong boxes, even in FP32.
"""

from typing import Any, List

from .machine import Machine
from .spec import BuildSpec

_FUSED_NODE = "{ForeignNode"


def fp32_selector(machine: Machine, network: Any, spec: BuildSpec) -> Any:
    """Lets a fused node choose only kernels with no FP16 tensor. None if the graph needs no selector."""
    trt = machine.trt
    kinds = {str(network.get_layer(index).type) for index in range(network.num_layers)}
    has_own_nms = any(constraint.node.startswith("own_nms/") for constraint in spec.constraints)
    # A fused node that holds a loop offers a selector no kernel at all, and the build fails.
    if not has_own_nms or "LayerType.LOOP_OUTPUT" in kinds:
        return None

    class Selector(trt.IAlgorithmSelector):  # type: ignore[name-defined]
        def select_algorithms(self, node: Any, choices: List[Any]) -> List[int]:
            every, tensors = list(range(len(choices))), range(node.num_inputs + node.num_outputs)
            if not node.name.startswith(_FUSED_NODE):
                return every
            types = [[choice.get_algorithm_io_info(place).dtype for place in tensors] for choice in choices]
            return [index for index in every if trt.float16 not in types[index]] or every

        def report_algorithms(self, nodes: Any, choices: Any) -> None:
            """The engine's inspector tells the same."""

    return Selector()
