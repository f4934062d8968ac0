"""Batches run on every core, each on one thread from decoding to the result.

That is faster than sharing the cores within a batch, and no number depends on how many cores there are.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from converters import progress
from converters.data.dataset import Batch, Sample, groups, read_batch
from converters.evaluate.runtime import cores
from converters.graph.interface import Interface

T = TypeVar("T")

# Each worker holds a batch's activations.
_MOST_WORKERS = 16


def over_batches(
    work: Callable[[Batch], T], samples: Sequence[Sample], interface: Interface, activity: str
) -> Iterator[T]:
    """The results in order. Only a few batches are under way at a time, so memory stays flat."""
    workers = min(cores(), _MOST_WORKERS)
    pending: deque[tuple[Future[T], int]] = deque()
    done = 0

    def oldest() -> T:
        nonlocal done
        future, count = pending.popleft()
        result = future.result()
        done += count
        progress.report(activity, done, len(samples))
        return result

    with ThreadPoolExecutor(workers) as pool:
        for group in groups(samples, interface):
            pending.append((pool.submit(lambda some: work(read_batch(some, interface)), group), len(group)))
            if len(pending) > 2 * workers:
                yield oldest()
        while pending:
            yield oldest()
