"""The splits sort the user's samples into those that shape a plan and those that judge it."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import compress

from converters.data.dataset import Sample, open_samples, split
from converters.data.listing import listing
from converters.evaluate.figures import FEWEST_HELD_OUT
from converters.evaluate.runtime import cores
from converters.graph.interface import Interface
from converters.progress import report
from converters.settings.precision import PlanSettings

# Enough to tell methods and layers apart.
TUNING_SAMPLES = 32


@dataclass(frozen=True)
class Splits:
    samples: Sequence[Sample] = ()
    """The held-out samples or, where there are none, calibration samples."""
    held_out: int = 0
    """How many distinct ones calibration has not seen: all or none."""
    tuning: Sequence[Sample] = ()
    """The last calibration samples, last first. A method and the layers to keep are chosen on them."""
    shared: int = 0
    """How many validation samples were left out, for being calibration samples too."""

    @property
    def shortage(self) -> str:
        """Why there are too few held-out samples, and how to get more. Empty if there are enough."""
        if self.held_out >= FEWEST_HELD_OUT:
            return ""
        shared = f" ({self.shared} validation samples are also calibration samples)" if self.shared else ""
        return (
            f"{self.held_out} held-out samples{shared}, and it takes {FEWEST_HELD_OUT}: give "
            f"validation.data that many of its own, or only calibration.data with {2 * FEWEST_HELD_OUT}"
        )


@contextmanager
def open_splits(
    settings: PlanSettings, interface: Interface, calibrated: int | None, *, fitted: bool = True
) -> Iterator[Splits]:
    """`calibrated` is how many samples Calibrate used, or None if this plan rests on no calibration.

    A plan that is not `fitted` to them, as FP16's is not, is judged on all of a data set that has one part.
    """
    with ExitStack() as stack:
        data, validation = settings.calibration.data, settings.validation
        listed = listing(validation.data, "val") if validation else None

        def judging() -> list[Sample]:
            assert validation
            return stack.enter_context(open_samples(validation.data, interface, listed=listed))

        one_part = bool(validation and listed and validation.data == data and not listed.has_parts)
        one_set = one_part and listed is not None and listed.form != "plain"
        if validation and (calibrated is None or data is None or (one_set and not fitted)):
            samples = judging()
            yield Splits(samples, _distinct(samples))
            return
        if data is None:
            yield Splits()
            return
        every = stack.enter_context(open_samples(data, interface))
        used, held_out = (every, []) if calibrated == len(every) else split(every)
        offered, shared = held_out or used, 0
        if one_set:  # of which only a sample may have been calibrated on
            offered, seen = judging(), {sample.digest for sample in used}
            held_out = list({each.digest: each for each in offered if each.digest not in seen}.values())
        elif validation and not one_part:
            held_out = _unseen(offered := judging(), used)
        if validation and not (one_set and held_out):
            shared = len(offered) - len(held_out)
        yield Splits(held_out or offered, _distinct(held_out), used[::-1][:TUNING_SAMPLES], shared)


def _distinct(samples: Sequence[Sample]) -> int:
    return len({sample.digest for sample in samples})


def _unseen(samples: Sequence[Sample], used: Sequence[Sample]) -> list[Sample]:
    """By what the model is fed, which is the same for a copy in another format or with other metadata."""
    report("looking for calibration samples in the validation data")
    with ThreadPoolExecutor(cores()) as pool:
        seen = set(pool.map(_fed, used))
        return list(compress(samples, (fed not in seen for fed in pool.map(_fed, samples))))


def _fed(sample: Sample) -> bytes:
    return hashlib.sha256(b"".join(values.tobytes() for values in sample.read().values())).digest()
