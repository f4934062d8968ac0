"""Run a build on pictures, folders and videos. Write a drawn copy of each, and predictions.json."""

import argparse
import collections
import itertools
import sys
import time
from pathlib import Path
from typing import Any, Callable, Deque, Dict, Iterable, Iterator, Optional, Sequence, Tuple

from converters.errors import EngineryError

from .drawing import draw
from .folder import BuildFolder
from .listing import Source, list_sources
from .predicting import Predictor
from .prediction import Prediction
from .preprocessing import Photo
from .results import PREDICTIONS, Results
from .video import open_video

_DRAWN_FROM = 0.25
_PROGRESS_SECONDS = 10


def add_arguments(arguments: argparse.ArgumentParser) -> None:
    add = arguments.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a picture, a video, or a folder of them")
    add(
        "--out",
        type=Path,
        default=Path("predictions"),
        metavar="D",
        help="the folder to write (default: %(default)s)",
    )
    text = f"leave out weaker objects (default: keep all that the build gives, and draw from {_DRAWN_FROM})"
    add("--score", type=float, metavar="S", help=text)
    add("--no-drawing", action="store_true", help="write only predictions.json and class maps")
    add("--batch", type=int, metavar="N", help="pictures at once (default: by the build's `batch`)")
    add(
        "--size",
        type=int,
        nargs=2,
        metavar=("H", "W"),
        help="the input's size, where the build takes several",
    )
    add("--engine", metavar="F", help="an engine of this build's graph to run in place of the folder's")
    add(
        "--plugin", action="append", default=[], metavar="F", help="a further plugin library; may be repeated"
    )
    add("--white-level", type=float, metavar="V", help="the value of white in pictures of more than 8 bits")


def run(args: argparse.Namespace, open_predictor: Callable[..., Predictor] = Predictor) -> int:
    """Returns the exit status, which is 1 if any input could not be read."""
    folder, sources = BuildFolder(args.folder), list_sources(args.inputs, args.out)
    if not folder.meanings and folder.setting("prepare", "raw_outputs"):
        raise EngineryError(
            f"The build in {folder.path} is for Ultralytics, which decodes its raw outputs itself.",
            f"Run `yolo predict model={folder.path / 'ultralytics/model.engine'}`, or build the model for a "
            "target without that bundle.",
        )
    if not folder.meanings:
        raise EngineryError(
            f"The build in {folder.path} does not say what its outputs mean, so there is nothing to show.",
            "Give the model a `task`, and build it again. In Python, a prediction has the raw `outputs`.",
        )
    names = [source.drawn for source in sources if not args.no_drawing]
    if {"class_map", "class_scores"} & set(folder.meanings.values()):
        names += [source.class_map for source in sources]
    results = Results(args.out, names, [source.path for source in sources])
    options = {"batch": args.batch, "size": args.size, "engine": args.engine, "white_level": args.white_level}
    with open_predictor(args.folder, score=args.score or 0.0, plugins=args.plugin, **options) as predictor:
        for note in _notes(folder, args.score):
            _tell(note)
        drawn_from = None if args.no_drawing else _DRAWN_FROM if args.score is None else args.score
        with results.predictions(predictor.ran_on) as add:
            work = _Run(predictor, results, add, drawn_from)
            for is_video, group in itertools.groupby(sources, lambda source: source.is_video):
                (work.videos if is_video else work.pictures)(group)
        print(work.summary())
    return 1 if results.skipped else 0


def main(folder: Path, argv: Optional[Sequence[str]] = None) -> int:
    """This is `python3 -m predictor`, for the build in which the package lies."""
    arguments = argparse.ArgumentParser(prog="python3 -m predictor", description=__doc__)
    add_arguments(arguments)
    arguments.set_defaults(folder=folder)
    try:
        return run(arguments.parse_args(argv))
    except (EngineryError, OSError) as error:
        _tell(f"Error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130


def _notes(folder: BuildFolder, score: Optional[float]) -> Iterator[str]:
    own = folder.interface.get("score_threshold")
    if score is not None and own is not None and score < own - 1e-6:
        yield (
            f"The build itself drops objects under a score of {own:g}, so --score {score:g} adds none. "
            "For those, lower the threshold in the config and build again."
        )
    if folder.manifest.get("labels_problem"):
        yield "Classes go by their numbers. " + folder.manifest["labels_problem"]


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _Run:
    def __init__(
        self,
        predictor: Predictor,
        results: Results,
        add: Callable[[Dict[str, Any]], None],
        drawn_from: Optional[float],
    ) -> None:
        self._predictor, self._results, self._add, self._drawn_from = predictor, results, add, drawn_from
        self._pictures = self._objects = self._undrawn = 0
        self._started = self._told = time.monotonic()

    def pictures(self, sources: Iterable[Source]) -> None:
        for photo, source, prediction in self._predicted(self._photos(sources)):
            self._record(prediction, {"path": source.path}, source.class_map)
            if self._drawn_from is not None:
                self._results.save(source.drawn, draw(photo, prediction, self._drawn_from))

    def videos(self, sources: Iterable[Source]) -> None:
        for source in sources:
            with self._results.replacing(source.drawn) as path:
                self._video(source, path)

    def summary(self) -> str:
        seconds = time.monotonic() - self._started
        has_boxes = "boxes" in self._predictor.folder.meanings.values()
        found = f", with {_counted(self._objects, 'object')}" if has_boxes else ""
        lines = [
            f"Ran {_counted(self._pictures, 'picture')} in {seconds:.1f} s on {self._predictor.where}{found}."
        ]
        if self._undrawn:
            weak = f"{_counted(self._undrawn, 'object')} under a score of {self._drawn_from}"
            lines.append(f"{weak} {'is' if self._undrawn == 1 else 'are'} not drawn; see --score.")
        if self._results.skipped:
            lines.append(f"{len(self._results.skipped)} of the inputs could not be read.")
        lines.append(f"Predictions: {self._results.folder / PREDICTIONS}")
        return "\n".join(lines).encode(errors="backslashreplace").decode()

    def _video(self, source: Source, path: Path) -> None:
        try:
            video = open_video(Path(source.path))
        except EngineryError as error:
            self._skip(source, error)
            return
        try:
            for number, (photo, seconds, prediction) in enumerate(
                self._predicted(self._frames(source, video))
            ):
                entry = {"path": source.path, "frame": number, "time": round(seconds, 4)}
                self._record(prediction, entry, f"{source.class_map}/{number:06d}.png")
                if self._drawn_from is not None:
                    video.write(path, draw(photo, prediction, self._drawn_from), seconds)
        finally:
            video.close()

    def _photos(self, sources: Iterable[Source]) -> Iterator[Tuple[Photo, Source]]:
        for source in sources:
            try:
                yield self._predictor.read(source.path), source
            except EngineryError as error:
                self._skip(source, error)

    def _frames(self, source: Source, video: Any) -> Iterator[Tuple[Photo, float]]:
        """The frames before a damaged one are kept."""
        try:
            yield from video.frames()
        except EngineryError as error:
            self._skip(source, error)

    def _predicted(self, photos: Iterable[Tuple[Photo, Any]]) -> Iterator[Tuple[Any, Any, Prediction]]:
        """Each photo, if it is to be drawn on, and what came with it, with its prediction."""
        waiting: Deque[Tuple[Any, Any]] = collections.deque()

        def noted() -> Iterator[Photo]:
            for photo, rest in photos:
                waiting.append((None if self._drawn_from is None else photo, rest))
                yield photo

        for prediction in self._predictor.stream(noted()):
            photo, rest = waiting.popleft()
            yield photo, rest, prediction

    def _record(self, prediction: Prediction, entry: Dict[str, Any], class_map: str) -> None:
        entry.update(prediction)
        if prediction.class_map is not None:
            self._results.save_class_map(class_map, prediction.class_map, len(prediction.labels))
            entry["class_map"] = class_map
        self._add(entry)
        self._pictures += 1
        if prediction.scores is not None:
            self._objects += len(prediction.scores)
            self._undrawn += int((prediction.scores < (self._drawn_from or 0)).sum())
        if time.monotonic() - self._told > _PROGRESS_SECONDS:
            self._told = time.monotonic()
            _tell(f"{self._pictures} pictures so far")

    def _skip(self, source: Source, error: EngineryError) -> None:
        _tell(f"Skipped: {error}")
        self._results.skipped.append({"path": source.path, "error": error.cause})


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)
