import tracemalloc

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from converters.data import parallel
from converters.data.dataset import open_samples
from converters.errors import EngineryError
from converters.graph.interface import Interface
from converters.precision.calibrate import calibrate
from converters.precision.statistics.histogram import TensorStatistics
from converters.precision.statistics.tables import PARTIAL, Statistics
from converters.settings.precision import CalibrateSettings
from tests.converters.precision.networks import Net, Planned, calibrated, inputs, residual, run, saved


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_peaks_and_means_are_those_of_the_real_tensors(tmp_path):
    clean, values = residual(tmp_path), inputs()
    statistics = Statistics.read(calibrated(clean, saved(tmp_path, values), hold_out=False)[0])
    for name, truth in run(clean, values, "stem_relu", "first_relu", "joined_relu").items():
        np.testing.assert_allclose(statistics.tensors[name].peaks, truth.max((0, 2, 3)), rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(
            statistics.tensors[name].means, truth.mean((0, 2, 3)), rtol=1e-4, atol=1e-6
        )
    assert statistics.peaks["x"] == np.abs(values).max()
    assert statistics.peaks["second"] >= run(clean, values, "second")["second"].max()


def test_the_partial_statistics_lack_the_samples_on_which_methods_are_compared(tmp_path):
    clean, data = residual(tmp_path), saved(tmp_path, inputs())
    partial = Statistics.read(calibrated(clean, data, hold_out=False)[0], PARTIAL)
    with open_samples(data, Interface.beside(clean)) as samples:
        first = np.stack([sample.read()["x"] for sample in samples[:30]])
    np.testing.assert_allclose(partial.tensors["x"].means, first.mean((0, 2, 3)), rtol=1e-4)
    assert (
        Planned(clean, data, validation=saved(tmp_path, inputs(2, seed=5))).findings.measurements["methods"][
            0
        ]["samples"]
        == 10
    )


def test_the_bytes_depend_on_neither_order_nor_workers(tmp_path, monkeypatch):
    clean, values = residual(tmp_path, largest=1), inputs()
    results = []
    for workers, order in ((1, values), (5, values[::-1])):
        monkeypatch.setattr(parallel, "cores", lambda workers=workers: workers)
        results.append(contents(calibrated(clean, saved(tmp_path, order))[0]))
    assert results[0] == results[1]


def test_the_scales_do_not_depend_on_the_batch(tmp_path):
    data = saved(tmp_path, inputs(41))
    graphs = [residual(tmp_path, largest=1), residual(tmp_path, largest=8), residual(tmp_path, 7, batch=7)]
    one, dynamic, fixed = (Planned(clean, data, method="mse").plan.ranges for clean in graphs)
    for ranges in (dynamic, fixed):
        assert ranges.pop("logits") == pytest.approx(one["logits"])  # Gemm's sums vary with the batch
        assert ranges == {name: limit for name, limit in one.items() if name != "logits"}


def test_a_histogram_is_the_same_whichever_sample_brings_the_peak():
    rng = np.random.default_rng(0)
    batches = [(rng.normal(size=(1, 2, 500)) * scale).astype(np.float32) for scale in (1e-12, 1e-3, 1, 300)]
    tables = []
    for order in (batches, batches[::-1]):
        tensor = TensorStatistics.empty(2, signed=True)
        for batch in order:
            tensor.count(np.abs(batch).max(2), batch)
        tables.append(tensor.counts)
    np.testing.assert_array_equal(*tables)
    assert tables[0].sum() == 4000


def test_memory_does_not_grow_with_the_samples(tmp_path):
    net = Net((3, 128, 128))
    clean, peaks = net.save(tmp_path, net.conv("only", net.x, 3, 4, kernel=1)), []
    for count in (60, 300):
        data = saved(tmp_path, inputs(count, (3, 128, 128)))
        tracemalloc.start()
        calibrated(clean, data)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 240 * 3 * 128 * 128 * 4 / 10


def test_nan_inside_the_graph_names_the_tensor_and_the_sample(tmp_path):
    net = Net()
    clean = net.save(tmp_path, net.conv("after", net.op("root", "Sqrt", net.x), 3, 4))
    values = np.abs(inputs(6))
    values[4, 0, 3, 3] = -1
    with pytest.raises(EngineryError, match=r"'root' \(layer 'root_layer'\).*'data.npy\[4\]'"):
        calibrated(clean, saved(tmp_path, values))


def test_nan_weights_are_named_though_a_relu_would_hide_them(tmp_path):
    net = Net()
    clean = net.save(tmp_path, net.conv("bad", net.x, 3, 4, weights=np.full((4, 3, 3, 3), np.nan)))
    with pytest.raises(EngineryError, match="'net/constant' hold NaN"):
        calibrated(clean, saved(tmp_path, inputs(2)))


def test_a_mask_of_minus_infinity_is_no_error(tmp_path):
    net = Net((8,))
    masked = net.op("masked", "Add", net.x, np.array([0] * 7 + [-np.inf]))
    clean, values = net.save(tmp_path, net.op("odds", "Softmax", masked)), inputs(4, (8,))
    tensor = Statistics.read(calibrated(clean, saved(tmp_path, values))[0]).tensors["masked"]
    assert tensor.infinite and tensor.peak == np.abs(values[:, :7]).max()


@pytest.mark.parametrize(
    ("preprocess", "expected"), [({"mean": 127, "std": 128}, None), (None, "raw pixels")]
)
def test_doubtful_data_is_warned_of(tmp_path, preprocess, expected):
    net = Net()
    clean = net.save(tmp_path, net.conv("only", net.x, 3, 4), layout="nchw", preprocess=preprocess)
    Image.new("RGB", (20, 20), "white").save(data := tmp_path / "white.png")
    few, *doubts = calibrated(clean, data)[1].warnings
    assert few.startswith("Only 1 distinct")
    assert [expected in doubt for doubt in doubts] == ([True] if expected else [])


@pytest.mark.parametrize(
    ("preprocess", "level", "message"),
    [
        ({"mean": 127, "std": 128}, 200, "reach about 1"),
        ({"fold": True}, 1, "reach about 255"),
        (None, 0, "is zero"),
        ({"std": 255}, 1, None),
        (None, 1, None),
    ],
)
def test_arrays_must_be_on_the_scale_that_the_engine_is_fed(tmp_path, preprocess, level, message):
    net = Net()
    clean = net.save(tmp_path, net.conv("only", net.x, 3, 4), layout="nchw", preprocess=preprocess)
    data = saved(tmp_path, np.full((1, 3, 16, 16), level))
    if message is None:
        assert calibrated(clean, data)[1].facts["calibration_samples"] == 1
        return
    with pytest.raises(EngineryError, match=message):
        calibrated(clean, data)
    with pytest.raises(EngineryError, match=message):
        Planned(clean, None, "fp16", validation=data)


def test_cuda_gives_the_cpus_ranges_or_says_what_to_install(tmp_path):
    clean, data = residual(tmp_path), saved(tmp_path, inputs())
    settings = CalibrateSettings(calibration={"data": data, "device": "cuda"})
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        with pytest.raises(EngineryError, match="onnxruntime-gpu"):
            calibrate(clean, settings, tmp_path)
    else:
        calibrate(clean, settings, tmp_path)
        on_cpu = Statistics.read(calibrated(clean, data)[0])
        assert Statistics.read(tmp_path).peaks == pytest.approx(on_cpu.peaks, rel=1e-4)
