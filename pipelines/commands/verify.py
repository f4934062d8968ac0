"""Check a release archive's hashes offline; with --rebuild, build it again and compare each file."""

import argparse
from pathlib import Path

from pipelines.commands.options import add_selection, add_workers, request_of
from pipelines.release.archive import find_archive, verify_archive
from pipelines.report.terminal import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "an archive, or the folder that holds it (default: <out>/release)"
    parser.add_argument("archive", nargs="?", type=Path, metavar="ARCHIVE", help=text)
    parser.add_argument("--rebuild", action="store_true", help="build again from --config, in an empty store")
    add_selection(parser)
    add_workers(parser)


def run(args: argparse.Namespace) -> int:
    request = request_of(args)
    archive = find_archive(args.archive or request.out / "release")
    lock, listed = verify_archive(archive)
    unlisted = "; no SHA256SUMS beside it lists the archive itself"
    also = ", and the archive matches SHA256SUMS" if listed else unlisted
    print(f"{archive}: all {len(lock.files)} files match the lock{also}.")
    if unrun := lock.never_ran:
        print(f"Never ran on a device: {', '.join(unrun)}")
    if lock.includes_samples:
        print("It holds the names of the samples, and any kit in it holds some of the samples themselves.")
    if not args.rebuild:
        return 0
    from pipelines.release.rebuild import DIFFERENT, rebuild

    verdicts = rebuild(archive, lock, request)
    print("\n".join(table([("File", "Rebuilt", "Why"), *verdicts])))
    return 1 if any(verdict.verdict == DIFFERENT for verdict in verdicts) else 0
