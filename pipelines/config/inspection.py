"""This module makes the config for a model that was named on the command line."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from converters.errors import EngineryError, suggest
from converters.frontends.choices import Choices, Starter
from converters.frontends.starter import starter_config
from converters.settings.cleanup import Task
from pipelines.config.schema import TargetSettings
from targets.bundles.servers import SERVERS, require_loadable
from targets.catalogue.lookup import resolve_platform
from targets.scheme import scheme_for
from targets.settings.build import BuilderOptions
from targets.settings.graph import GraphOptions, PlatformChoice


def inspect_model(source: Path | str, config_folder: Path, choices: Choices) -> Starter:
    """A mistake in the choices is named first, since loading a model can take a while."""
    _check(choices)
    with _log_held_back():
        return starter_config(source, config_folder, choices)


def _check(choices: Choices) -> None:
    if choices.task and choices.task not in get_args(Task):
        raise EngineryError(f"--task '{choices.task}' is not allowed.", suggest(choices.task, get_args(Task)))
    for keys in choices.targets.values():
        for bundle in keys.get("bundles", ()):
            if bundle.lower() not in SERVERS:
                raise EngineryError(f"--bundle '{bundle}' is not allowed.", suggest(bundle, SERVERS))
        try:
            target = TargetSettings.model_validate(keys)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise EngineryError(f"--ssh '{keys.get('ssh')}': {problem}.", "Write it as me@orin.") from error
        try:
            platform = resolve_platform(PlatformChoice.of(target))
        except EngineryError as error:
            fix = error.fix.replace("Add `release:`", f"Write `--target {target.board}:RELEASE`")
            raise EngineryError(error.cause, fix) from error
        require_loadable(target.bundles, platform, BuilderOptions.of(target))
        for precision in choices.precisions:
            scheme_for(platform, GraphOptions.of(target), precision)


@contextmanager
def _log_held_back() -> Iterator[None]:
    """A framework's process writes banners and tracebacks. They show only if an error points to them."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        terminal = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            try:
                yield
            finally:
                sys.stderr.flush()
                os.dup2(terminal, 2)
                os.close(terminal)
        except EngineryError as error:
            if re.search(r"\blog\b", error.fix):
                log.seek(0)
                print(f"The log:\n{log.read()}", file=sys.stderr)
            raise
