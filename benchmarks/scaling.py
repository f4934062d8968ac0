"""Time and memory a build, at 100 and at 1,000 builds: in cold scheduling, and in a rerun with nothing to do.

    python -m benchmarks.scaling

To leave only scheduling, the store and the reports, the cold run's stages are fakes that write a few bytes.
The peer is Luigi's own scheduler with as many empty tasks, all given at once.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.processes import Cost, build_command, measure, median, write_small_models

TARGETS = 10
PEER_SIZES = (100, 400)


def build_with_fake_stages() -> None:
    from pipelines import cli
    from pipelines.execution import child, preloading

    def fake(job: Any, *_: object) -> dict[str, Any]:
        name = {"export": "exported.onnx", "clean": "clean.onnx", "engine": "model.engine"}.get(
            job.kind, "model.onnx"
        )
        (job.out / name).write_text(job.scratch.name)
        facts = dict.fromkeys(
            ("engine_identity", "check_identity", "source_identity", "runs_identity"), job.scratch.name
        )
        return {"facts": facts, "measurements": {}}

    child.run_in_child, preloading.load = fake, lambda stage: None
    sys.exit(cli.main(["build", "--config", "enginery.yaml", "--store", "store"]))


def build_with_luigi_alone(builds: int) -> None:
    import luigi

    finished = set()

    class Empty(luigi.Task):
        build, step = luigi.IntParameter(), luigi.IntParameter()

        def requires(self) -> list["Empty"]:
            return [Empty(self.build, self.step - 1)] if self.step else []

        def complete(self) -> bool:
            return self.task_id in finished

        def run(self) -> None:
            finished.add(self.task_id)

    luigi.build([Empty(build, 3) for build in range(builds)], local_scheduler=True, log_level="ERROR")


def show(title: str, costs: dict[int, Cost]) -> None:
    (few, small), (many, large) = costs.items()
    for builds, cost in costs.items():
        each = f"{1000 * cost.seconds / builds:7.2f} ms a build"
        print(f"{title:<14}{builds:>5} builds {cost.seconds:7.2f} s {each} {cost.mebibytes:5.0f} MiB")
    time, memory = (b / many / (a / few) for a, b in zip(small, large, strict=True))
    print(f"{'':<14}a build, {many} against {few}: time {time:.2f}×, memory {memory:.2f}×")


def main(folder: Path) -> None:
    def call(function: str) -> list[object]:
        root = str(Path(__file__).parent.parent)
        return [
            sys.executable,
            "-c",
            f"import sys; sys.path[0] = {root!r}; from benchmarks.scaling import *; {function}",
        ]

    cold, rerun = {}, {}
    for builds in (100, 1000):
        write_small_models(project := folder / str(builds), builds // TARGETS, TARGETS)
        cold[builds] = measure(call("build_with_fake_stages()"), project)
        rerun[builds] = median([measure(build_command("--store", "store"), project) for _ in range(5)])
    show("cold", cold)
    show("rerun", rerun)
    show(
        "Luigi alone", {size: measure(call(f"build_with_luigi_alone({size})"), folder) for size in PEER_SIZES}
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
