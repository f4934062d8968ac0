"""A request is what a user asked for: the options that every task and command shares."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

EXAMPLE = Path(__file__).parent / "example" / "enginery.yaml"

Names = str | Iterable[str] | None
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


@dataclass(frozen=True)
class Request:
    configs: tuple[Path, ...] = (EXAMPLE,)
    models: tuple[str, ...] = ()
    """Empty means all, as for `targets` and `precisions`."""
    targets: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()
    out: Path = Path("out")
    store: str | None = None
    until: str = "BuildEngine"
    """The last task to run."""
    workers: int = 1
    scheduler: str | None = None
    """The URL of a `luigid`."""
    take: str = "all"
    """The steps that this machine runs: `all`, `graphs` or `builds`."""
    wait: float = 600
    """How many seconds a step that only another machine can run may go untaken."""
    recheck: bool = False
    """Runs the engines on their devices again, without rebuilding them."""
    lock: Path | None = None
    """A lock file that the run must not drift from."""
    keeps_others: bool = False
    """Leaves in out/ the builds that the config no longer lists, since each command line writes it anew."""
    commits: tuple[tuple[str, str], ...] = ()
    """Names of models on a hub, each with the commit to build. A `lock` has its own."""
    refresh: bool = False
    """Asks the hub again which commit a branch or tag stands for."""
    task: str = ""
    """The id of the Luigi task that asks, if one does."""

    @property
    def is_narrowed(self) -> bool:
        return bool(self.models or self.targets or self.precisions)


def as_names(names: Names) -> tuple[str, ...]:
    """One name, several with commas between, or a list of either."""
    listed = [names] if isinstance(names, str) else names or ()
    return tuple(name for item in listed for part in item.split(",") if (name := part.strip()))


def as_configs(paths: Paths) -> tuple[Path, ...]:
    """Like `as_names`, for paths. None is the packaged example; a folder is all the YAML files in it."""
    found: list[Path] = []
    for item in [paths] if isinstance(paths, str | os.PathLike) else paths or ():
        for name in (item,) if os.path.exists(item) else as_names(os.fspath(item)):
            path = Path(os.path.expanduser(name))
            inside = sorted([*path.glob("*.yaml"), *path.glob("*.yml")]) if path.is_dir() else []
            found += inside or [path]
    return tuple(dict.fromkeys(Path(os.path.abspath(path)) for path in found)) or (EXAMPLE,)


def lock_path(locked: bool, lock: str | os.PathLike[str] | None, out: Path) -> Path | None:
    """Naming a lock file implies `--locked`."""
    if lock:
        return Path(lock)
    return out / "release" / "enginery.lock" if locked else None
