"""This module turns `enginery build SOURCE` into a request, by writing the model's config into out/."""

import argparse
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from converters.errors import EngineryError
from converters.frontends.choices import Choices, Starter
from converters.frontends.companions import files_within
from converters.precision.formats.table import FORMATS
from pipelines.commands.source_options import choices_of, source_of
from pipelines.plan.code import code_digests
from pipelines.plan.tools import Installed
from pipelines.report.out_folder import opened
from pipelines.request import Request
from pipelines.store.hashing import digest_of
from pipelines.store.memo import stamp
from pipelines.store.store import Store

CONFIG = "enginery.yaml"


def from_source(args: argparse.Namespace, request: Request) -> Request:
    if args.config or args.model:
        option = "--config" if args.config else "--model"
        raise EngineryError(f"{option} is for a config, but '{args.source}' names a model.", "Give only one.")
    source, choices = source_of(args.source), choices_of(args)
    if not choices.data and (quantized := [name for name in choices.precisions if name in FORMATS]):
        fix = "Add --data, with a data set or a folder of a few hundred typical inputs."
        raise EngineryError(f"--precision {quantized[0]} needs data to calibrate on.", fix)
    if request.lock and isinstance(source, str):
        from pipelines.release.lock import read_lock

        locked = (name for name in read_lock(request.lock).commits if name.partition("@")[0] == source)
        source = next(locked, source)
    starter, config = _inspected(source, choices, request), request.out / CONFIG
    with opened(request.out) as folder:
        folder.recognise_reports()
        folder.update({CONFIG: starter.text.encode()})
    notes = [f"You had edited {config}. Your copy is now {path}." for path in folder.set_aside]
    notes += [f"The model does not state its {key}, so {config} holds a guess." for key in starter.guesses]
    print(*notes, f"{starter.summary} Its config is {config}.", sep="\n", file=sys.stderr)
    has_pictures = choices.data and choices.data.suffix.lower() not in (".npy", ".npz")
    bundles = (bundle.lower() for keys in choices.targets.values() for bundle in keys.get("bundles", ()))
    if starter.lacks_preprocess and (has_pictures or "deepstream" in bundles):
        raise EngineryError(
            "The model does not state how a picture becomes its input, and a guess would spoil every result.",
            f"Fill in `preprocess` in {config}, then run: enginery build --config {shlex.quote(str(config))}",
        )
    return replace(request, configs=(config.absolute(),), targets=(), precisions=(), keeps_others=True)


def config_hint(request: Request) -> str:
    """A stage's errors name the keys of a config, which the user of the one line has not seen."""
    config = request.out / CONFIG
    command = f"enginery build --config {shlex.quote(str(config))}"
    return f"Any key that a fix names is in {config}. After changing that, run: {command}"


def _inspected(source: Path | str, choices: Choices, request: Request) -> Starter:
    """Loading a model takes seconds, so the same line is answered from memory until something changes."""

    def inspect() -> Starter:
        from pipelines.config.inspection import inspect_model

        return inspect_model(source, request.out.absolute(), choices)

    memo = Store(request.store).memo
    installed = Installed.of(choices.python, memo) if choices.python else Installed(sys.path, memo)
    named = [path for path in (source, choices.weights) if isinstance(path, Path)]
    # The rest of a model, such as a prototxt's weights, lies beside the file that names it.
    files = [
        file for path in named for file in (files_within(path) if path.is_dir() else path.parent.iterdir())
    ]
    stamps = sorted(stamp(file) for file in files if file.is_file())
    version = digest_of([stamps, stamp(choices.data or ""), installed.digest, code_digests(memo)["config"]])
    name = f"starter:{digest_of([str(source), str(choices), str(request.out.absolute())])}"
    if request.refresh:
        memo.put(name, "", "")
    starter = Starter(*memo.remember(name, version, inspect))
    memo.save()
    return starter
