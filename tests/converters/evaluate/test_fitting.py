import numpy as np
import pytest
from PIL import Image

from converters.evaluate.source import measure_source
from converters.families.card import ModelCard
from converters.graph.interface import Interface
from converters.settings.precision import MeasureSettings
from converters.settings.preprocess import Preprocess
from tests.converters.precision.networks import Net


def warnings_of(folder, resize, labelled):
    """The model names the strongest colour. That of a photo's middle is its class, and its sides are red."""
    net = Net()
    logits = net.op("logits", "Flatten", net.op("means", "GlobalAveragePool", net.x))
    clean = net.save(folder, logits, layout="nchw", preprocess=Preprocess(resize=resize, std=255))
    card = ModelCard(preprocess=Preprocess(resize="crop", std=255))
    meant = {"card": card, "task": "classify", "meanings": {"logits": "logits"}}
    Interface.beside(clean).model_copy(update=meant).write_beside(clean)
    for number in range(20):
        pixels = np.full((16, 64, 3), (200, number, 0), np.uint8)
        pixels[:, 20:44] = np.eye(3)[number % 2] * 200
        Image.fromarray(pixels).save(folder / f"{number}.png")
    lines = (f"{number}.png" + f" {number % 2}" * labelled for number in range(20))
    (folder / "val.txt").write_text("\n".join(lines))
    return measure_source(clean, MeasureSettings(validation={"data": folder / "val.txt"}), folder).warnings


@pytest.mark.parametrize(
    ("labelled", "figures"), [(True, "top-1 is 100.0%, and as fed 50.0%"), (False, "by only 50.0%")]
)
def test_what_another_fitting_costs_is_measured(tmp_path, labelled, figures):
    (warning,) = warnings_of(tmp_path, "stretch", labelled)
    assert "states `resize: crop`" in warning and figures in warning


def test_the_stated_fitting_gets_no_warning(tmp_path):
    assert not warnings_of(tmp_path, "crop", labelled=True)
