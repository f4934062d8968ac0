from types import SimpleNamespace

import pytest

from targets.explain.diagnose import explain
from targets.kit.script import workspace
from targets.kit.script.workspace import GIB, MIB, enlarged, room

SKIPPED = "Skipping tactic 0 due to insufficient memory on requested size of {} detected for tactic 0."
NO_IMPLEMENTATION = "Could not find any implementation for node {ForeignNode[4107...ScatterND_8175]}."
BUDGET = "(foreignNode) [pass.cpp:2417: run_passes] Exceeded mem budget of 17072128. Need 50331648"
OVER_BUDGET = "Error Code 2: OutOfMemory (Requested size was 17072128 bytes.)"
DEVICE_FULL = "Error Code 1: Cuda Runtime (out of memory)"


def gpu(free, shared):
    return SimpleNamespace(memory=lambda: (free, 2 * free), shared_memory=shared)


def test_a_gpu_of_its_own_gives_most_of_its_free_memory():
    assert room(gpu(12 * GIB, shared=False), None, None) == (8 * GIB, 12 * GIB)


def test_shared_memory_leaves_room_for_the_cpu_and_counts_the_page_cache(monkeypatch, tmp_path):
    (tmp_path / "meminfo").write_text(f"MemFree: 1000 kB\nMemAvailable:    {6 * MIB} kB\n")
    monkeypatch.setattr(workspace, "MEMINFO", tmp_path / "meminfo")
    assert room(gpu(MIB, shared=True), None, None) == (GIB, 4.5 * GIB)


def test_settings_come_first():
    device = gpu(2 * GIB, shared=False)
    assert room(device, 4 * GIB, None) == (4 * GIB, 4 * GIB)
    assert room(device, None, 100 * MIB) == (100 * MIB, 100 * MIB)


@pytest.mark.parametrize(
    ("errors", "notes", "size"),
    [
        ([NO_IMPLEMENTATION], [SKIPPED.format(900 * MIB), SKIPPED.format(110933120)], 106 * MIB),
        ([NO_IMPLEMENTATION], [SKIPPED.format(17 * MIB)], 32 * MIB),
        ([NO_IMPLEMENTATION], [SKIPPED.format(5 * GIB)], GIB),
        (["Try increasing the workspace size with IBuilderConfig::setMaxWorkspaceSize()"], [], 64 * MIB),
        (["no tactics to implement the operation within workspace limit"], [], 64 * MIB),
        ([OVER_BUDGET], [BUDGET], 48 * MIB),
        ([NO_IMPLEMENTATION], [BUDGET], 48 * MIB),
        ([DEVICE_FULL, OVER_BUDGET], [BUDGET], None),
        ([DEVICE_FULL, NO_IMPLEMENTATION], [SKIPPED.format(110933120)], None),
        ([NO_IMPLEMENTATION], [SKIPPED.format(MIB)], None),
        (["Assertion frobnicator failed."], [SKIPPED.format(110933120)], None),
        ([NO_IMPLEMENTATION], [], None),
        (["reshape would change volume"], [SKIPPED.format(110933120)], None),
        ([f"OutOfMemory (Requested size was {16 * MIB} bytes.)"], [], None),
    ],
)
def test_the_retry_and_explain_read_a_log_alike(errors, notes, size):
    assert enlarged(16 * MIB, GIB, errors, notes, rtx=False) == size
    lines = ["Building with a workspace of 16 MiB", *(f"[V] {note}" for note in notes)]
    told = [each.name for each in explain("\n".join(lines + [f"[E] {error}" for error in errors]))]
    assert told == ["workspace"] if size else "workspace" not in told


def test_rtx_allocates_nothing_so_its_out_of_memory_is_the_workspace():
    assert enlarged(16 * MIB, GIB, [OVER_BUDGET], [], rtx=True) == 64 * MIB
    assert [each.name for each in explain(f"TensorRT-RTX 1.7\n[E] {OVER_BUDGET}")] == ["workspace"]
