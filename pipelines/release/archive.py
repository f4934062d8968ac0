"""This module writes an archive with no trace of who, where or when, and checks one without trusting it."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from converters.errors import EngineryError
from converters.text import decode_text
from pipelines.release import lock as locks
from pipelines.release.lock import Lock, parse_lock, read_lock
from pipelines.store.hashing import copy_and_digest, digest_of_file, digest_of_stream

SUMS = "SHA256SUMS"
MAX_MEMBERS = 100_000
MAX_BYTES = 256 << 30


def _unfit(path: Path, what: str) -> EngineryError:
    fix = "Don't deploy from it. Get the archive again from whoever released it."
    return EngineryError(f"{path} {what}", fix)


def archive_name(project: str, version: str) -> str:
    return f"{project}-{version}.tar.gz"


def sums_text(digests: dict[str, str]) -> bytes:
    """As `sha256sum --check` reads it."""
    return "".join(f"{digest}  {name}\n" for name, digest in sorted(digests.items())).encode()


def read_sums(folder: Path) -> dict[str, str]:
    path = folder / SUMS
    lines = decode_text(path.read_bytes(), path).splitlines() if path.is_file() else []
    return {line[66:]: line[:64].lower() for line in lines if line[66:]}


def write_archive(path: Path, lock: Lock, folder: Path) -> None:
    """`folder` holds the lock's file, which goes first for `verify_archive`, and the files that it lists."""
    root = path.name.removesuffix(".tar.gz")
    with (
        path.open("wb") as file,
        # Weights hardly compress, so a higher level would only cost time.
        gzip.GzipFile("", "wb", 1, file, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive,
    ):
        for name in (locks.NAME, *lock.files):
            status, member = (folder / name).stat(), tarfile.TarInfo(f"{root}/{name}")
            member.size, member.mode = status.st_size, 0o755 if status.st_mode & 0o100 else 0o644
            with (folder / name).open("rb") as content:
                archive.addfile(member, content)


def find_archive(path: Path) -> Path:
    """In a release folder, the archive that its lock file describes."""
    if path.is_dir():
        lock = read_lock(path / locks.NAME)
        path /= Path(archive_name(lock.project, lock.version)).name
    if not path.is_file():
        cause = f"There is no archive at {path}."
        raise EngineryError(cause, "Name the .tar.gz that `enginery release` wrote.")
    return path


def verify_archive(path: Path, unpack_to: Path | None = None) -> tuple[Lock, bool]:
    """The archive's lock, and whether a SHA256SUMS beside it vouched for it. Raises on any mismatch."""
    try:
        lock, problems = _compare_with_lock(path, unpack_to)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, RecursionError) as error:
        raise _unfit(path, f"is damaged, or is not a .tar.gz: {error}.") from error
    listed = read_sums(path.parent).get(path.name)
    if listed and listed != digest_of_file(path):
        problems.append(f"the archive does not match {SUMS}")
    if problems:
        raise _unfit(path, "\n  ".join(["has been changed:", *problems]))
    return lock, bool(listed)


def _compare_with_lock(path: Path, unpack_to: Path | None) -> tuple[Lock, list[str]]:
    lock, problems, seen = None, [], set()
    for name, size, content in _members(path):
        if lock is None:
            if name != locks.NAME or size > locks.MAX_BYTES:
                raise _unfit(path, f"is not an Enginery release: it does not start with {locks.NAME}.")
            lock = parse_lock(content.read(), f"{locks.NAME} in {path}")
        elif name in seen or name not in lock.files or size != lock.files[name].size:
            # Stop here: nothing says how much this member may take to read.
            what = "has another size" if name in lock.files else "is not in the lock"
            raise _unfit(path, f"has been changed: {name} {'is there twice' if name in seen else what}.")
        elif _digest(content, unpack_to and unpack_to / name) != lock.files[name].sha256:
            problems.append(f"{name} does not match its hash")
        seen.add(name)
    if lock is None:
        raise _unfit(path, "is empty.")
    return lock, problems + [f"{name} is missing" for name in lock.files if name not in seen]


def _digest(content: IO[bytes], copy: Path | None) -> str:
    if copy is None:
        return digest_of_stream(content)
    copy.parent.mkdir(parents=True, exist_ok=True)
    with copy.open("wb") as file:
        return copy_and_digest(content, file)


class _Bounded(gzip.GzipFile):
    """tarfile reads a long name or an extended header whole, at whatever size the archive claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= locks.MAX_BYTES:
            raise tarfile.ReadError("a header is too large")
        return super().read(size)


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Each file's name below the top folder, its size and its content."""
    total = 0
    with _Bounded(path) as packed, tarfile.open(fileobj=packed, mode="r:", encoding="utf-8") as archive:
        for count, member in enumerate(archive, start=1):
            parts, total = PurePosixPath(member.name).parts, total + member.size
            if count > MAX_MEMBERS or total > MAX_BYTES:
                raise _unfit(path, f"holds more than {MAX_MEMBERS} files or {MAX_BYTES >> 30} GiB.")
            if not member.isreg() or member.issparse() or len(parts) < 2 or ".." in parts or parts[0] == "/":
                raise _unfit(path, f"holds {member.name!r}, which is not a plain file inside it.")
            yield "/".join(parts[1:]), member.size, archive.extractfile(member) or io.BytesIO()
        # Reading to the end also checks gzip's checksum.
        if packed.read(1 << 16).strip(b"\0") or packed.read(1):
            raise tarfile.ReadError("there is more after its end")
