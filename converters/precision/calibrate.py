"""The Calibrate stage passes over the data once, for the statistics of every target, format and method."""

from pathlib import Path
from typing import Any

from converters.cleanup.passes.finite import refuse_broken_weights
from converters.data.dataset import open_samples, split
from converters.data.entry import MOST_TRAINING_PICTURES
from converters.data.images import PictureInput
from converters.data.listing import listing
from converters.data.parallel import over_batches
from converters.errors import EngineryError
from converters.evaluate.runtime import CannotRun
from converters.evaluate.splits import TUNING_SAMPLES
from converters.findings import Findings
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.precision.statistics.gather import gather
from converters.precision.statistics.plausibility import data_warnings, refuse_wrong_scale
from converters.precision.statistics.tables import PARTIAL
from converters.settings.precision import CalibrateSettings


def calibrate(clean: Path, settings: CalibrateSettings, out: Path) -> Findings:
    data = settings.calibration.data
    if data is None:
        raise EngineryError("There is nothing to calibrate on.", "Set calibration.data for this model.")
    model, interface = load_graph(clean), Interface.beside(clean)
    refuse_broken_weights(model)
    listed = listing(data, "train")
    with open_samples(data, interface, listed=listed) as samples:
        judged_apart = listed.has_parts and settings.validation_part
        used, held_out = split(samples) if settings.hold_out and not judged_apart else (samples, [])
        # A corrupt image should fail this stage, whichever side of the split it fell on.
        for _ in over_batches(lambda batch: None, held_out, interface, "reading held-out samples"):
            pass
        try:
            cut = len(used) - min(len(used) // 4, TUNING_SAMPLES)
            cuda = settings.calibration.device == "cuda"
            counted = gather(model, interface, used[:cut], used[cut:], cuda=cuda)
            next(counted).write(out, PARTIAL)
            statistics = next(counted)
        except CannotRun as error:
            fix = "Check the data's values. A plugin operator needs a twin, or else calibration.cache."
            raise EngineryError(error.cause, error.fix or fix) from error
    refuse_wrong_scale(interface, statistics.peaks, "calibration.data")
    statistics.write(out)
    measurements: dict[str, Any] = {
        "pictures": [sample.digest.hex() for sample in used if sample.entry][:MOST_TRAINING_PICTURES]
    }
    if measurements["pictures"]:
        fed = PictureInput.of(interface, [sample.entry for sample in samples if sample.entry])
        preprocess = fed.preprocess.model_dump(mode="json") | {"white_level": fed.white}
        width, height = fed.size
        measurements["fed"] = {
            "width": width,
            "height": height,
            "channels": fed.channels,
            "preprocess": preprocess,
        }
    return Findings(
        warnings=data_warnings(model, interface, statistics, samples),
        facts={"calibration_samples": len(used), "held_out_samples": len(held_out)},
        measurements=measurements,
    )
