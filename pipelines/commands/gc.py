"""Trim the store by age or size. Safe during a build; releases and imported engines are kept."""

import argparse
import re
from typing import Any

from pydantic import TypeAdapter, ValidationError

from converters.errors import EngineryError
from converters.settings.base import Bytes, Seconds
from pipelines.commands.options import add_store
from pipelines.report.terminal import size_text
from pipelines.store.gc import collect
from pipelines.store.store import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    text = "remove what no run has used for this long, such as 30d"
    parser.add_argument("--older-than", metavar="AGE", help=text)
    text = "remove the least recently used down to this, such as 20GiB"
    parser.add_argument("--max-size", metavar="SIZE", help=text)
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")


def _quantity(option: str, text: str | None, kind: Any, example: str) -> int | None:
    if text is None:
        return None
    if re.fullmatch(r"0[A-Za-z]*", text):
        return 0
    if kind is Seconds and text.isdigit():  # 30 could well mean days
        raise EngineryError(f"{option}: '{text}' has no unit.", f"Write it like {example}.")
    try:
        return int(TypeAdapter(kind).validate_python(text))
    except ValidationError as error:
        raise EngineryError(f"{option}: '{text}' is not understood.", f"Write it like {example}.") from error


def run(args: argparse.Namespace) -> int:
    age = _quantity("--older-than", args.older_than, Seconds, "30d")
    size = _quantity("--max-size", args.max_size, Bytes, "20GiB")
    if age is None and size is None:
        raise EngineryError("gc was given no limit.", "Give --older-than 30d, --max-size 20GiB, or both.")
    store = Store(args.store)
    swept = collect(store, age, size, args.dry_run)
    verb = "Would remove" if args.dry_run else "Removed"
    print(f"{verb} {swept.results} results, {size_text(swept.freed)}, from {store.location}.")
    needed = f"releases, imports and running builds need {size_text(swept.pinned)}"
    print(f"{size_text(swept.kept)} remain, of which {needed}.")
    return 0
