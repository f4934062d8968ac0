"""A cold batch of small models in three precisions: two workers, beside one worker held to one core.

python -m benchmarks.workers [MODELS]      # 20 unless told
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import EXAMPLE, build_command, measure, write_small_models


def main(folder: Path, models: int) -> None:
    data = {"calibration": {"data": str(EXAMPLE / "calibration")}}
    write_small_models(folder, models, precision=["fp32", "fp16", "int8"], **data)
    cores = sorted(os.sched_getaffinity(0))
    measure(build_command("--model", "m0", "--store", "warm-up"), folder)
    seconds: dict[int, list[float]] = {1: [], 2: []}
    for run, workers in enumerate((1, 2, 2, 1)):  # in this order, a machine that drifts favours neither
        os.sched_setaffinity(0, cores[:workers])
        options = ("--workers", workers, "--store", f"store{run}", "--out", f"out{run}")
        seconds[workers].append(round(measure(build_command(*options), folder).seconds, 1))
    print(f"one worker, one core   {seconds[1]} s")
    print(f"two workers, two cores {seconds[2]} s")
    print(f"{sum(seconds[1]) / sum(seconds[2]):.2f}× as fast (target: at least 1.6×)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 20)
