"""This module has the options that several commands share."""

import argparse
from pathlib import Path

from pipelines.api import select
from pipelines.report.report import Report
from pipelines.report.terminal import show
from pipelines.request import Request, lock_path


def add_store(parser: argparse.ArgumentParser) -> None:
    text = "a folder or s3:// URL for the cache (default: $ENGINERY_STORE, or the user's cache folder)"
    parser.add_argument("--store", metavar="D", help=text)


def add_selection(parser: argparse.ArgumentParser) -> None:
    text = "a YAML config or a folder of them; may be repeated (default: the packaged example)"
    parser.add_argument("--config", action="append", metavar="F", help=text)
    for option in ("model", "target", "precision"):
        text = f"only this {option}; may be repeated (default: all that the config lists)"
        parser.add_argument(f"--{option}", action="append", metavar=option[0].upper(), help=text)
    parser.add_argument("--out", metavar="D", help="the folder for engines and reports (default: out)")
    add_store(parser)


def add_workers(parser: argparse.ArgumentParser, default: int = 1) -> None:
    text = "stages at once (default: %(default)s)"
    parser.add_argument("--workers", type=int, default=default, metavar="N", help=text)


def add_machines(parser: argparse.ArgumentParser, workers: int = 1) -> None:
    add_workers(parser, workers)
    text = "a luigid, to share the work with other machines"
    parser.add_argument("--scheduler", "--scheduler-url", metavar="URL", help=text)
    text = "the steps that this machine runs: those on a device (builds), the others (graphs), or all"
    parser.add_argument("--take", choices=("all", "graphs", "builds"), default="all", help=text)


def add_run(parser: argparse.ArgumentParser, workers: int = 1) -> None:
    add_selection(parser)
    add_machines(parser, workers)
    text = "seconds to wait for another machine to take a step (default: %(default)s)"
    parser.add_argument("--wait", type=float, default=Request.wait, metavar="S", help=text)
    parser.add_argument("--recheck", action="store_true", help="run the engines on their devices again")
    text = "ask the hub again which commit a branch or tag stands for"
    parser.add_argument("--refresh", action="store_true", help=text)
    parser.add_argument("--locked", action="store_true", help="fail on any drift from the lock file")
    parser.add_argument("--lock", metavar="F", help="the lock file (default: <out>/release/enginery.lock)")


def request_of(args: argparse.Namespace, until: str = "BuildEngine") -> Request:
    given = vars(args)
    out = Path(args.out or "out")
    names = ("model", "target", "precision", "store", "workers", "scheduler", "take", "wait", "recheck")
    lock = lock_path(given.get("locked", False), given.get("lock"), out)
    options = {name: given[name] for name in (*names, "refresh") if name in given}
    return select(args.config, out=out, lock=lock, until=until, **options)


def finish(report: Report) -> int:
    show(report)
    return 0 if report.ok else 1
