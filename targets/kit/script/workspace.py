"""This module chooses the builder's workspace, and a larger one when a build fails for want of it."""

import re
from pathlib import Path
from typing import List, Optional, Tuple

from converters.predictor.cuda import Gpu

from .causes import MIB, shortfall
from .failure import Failure

GIB = 1 << 30
MEMINFO = Path("/proc/meminfo")

_SCRATCH = re.compile(r"Scratch Memory: (\d+)")


def room(gpu: Optional[Gpu], workspace: Optional[int], workspace_max: Optional[int]) -> Tuple[int, int]:
    """The size to try first and the size not to pass: the settings, or else shares of the free memory."""
    if gpu is None:
        # RTX reserves nothing while it builds. The first size suits the smallest GPUs that it runs on.
        first, most = 2 * GIB, 64 * GIB
    elif gpu.shared_memory:
        # The builder's own copies of the weights come out of the same memory.
        free = _available_to_both(gpu)
        first, most = _power_of_two(free // 4), free * 3 // 4
    else:
        free = gpu.memory()[0]
        first, most = _power_of_two(free * 3 // 4), free
    most = workspace_max or max(most, workspace or 0)
    return workspace or min(first, most), most


def _available_to_both(gpu: Gpu) -> int:
    """CUDA counts the page cache as used, although Linux would give it up."""
    match = re.search(r"MemAvailable:\s*(\d+) kB", MEMINFO.read_text()) if MEMINFO.exists() else None
    return int(match.group(1)) * 1024 if match else gpu.memory()[0]


def _power_of_two(size: int) -> int:
    """Rounds down, so that the choice stays the same while the free memory wavers."""
    return max(1 << max(size.bit_length() - 1, 0), 16 * MIB)


def enlarged(size: int, most: int, errors: List[str], notes: List[str], rtx: bool) -> Optional[int]:
    """The workspace for the next try, or None if this build failed for another reason."""
    found = shortfall("\n".join(notes + ["[E] " + error for error in errors]), size, rtx)
    if not found:
        return None
    request = found.request
    if size >= most:
        wish = f"; TensorRT asked for {in_mib(request)}" if request else ""
        raise Failure(
            f"The build needs a larger workspace than {in_mib(size)}, which is the most allowed{wish}.",
            "Raise 'workspace_max', free memory on the device, or lower the largest batch or input size.",
        )
    return min(max(-(-request // MIB) * MIB, 2 * size) if request else 4 * size, most)


def needed(notes: List[str]) -> Optional[int]:
    """The scratch memory of the finished engine, where TensorRT tells it."""
    return max((int(size) for line in notes for size in _SCRATCH.findall(line)), default=None)


def in_mib(size: int) -> str:
    return f"{size / MIB:.6g} MiB"
