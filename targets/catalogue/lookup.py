"""This module turns the names in a target into the facts about its machine."""

import re

from converters.errors import EngineryError, suggest
from targets.catalogue.tables import Catalogue, load_catalogue
from targets.platform import OLDEST_TENSORRT, USUAL_PRECISIONS, Platform, numbers
from targets.settings.catalogue import Board, CatalogueAdditions, Release, TensorrtVersion
from targets.settings.graph import PlatformChoice

_SHORT = {"jp": "jetpack", "ds": "deepstream", "nvidiajetpack": "jetpack"}
_WHICH_JETPACK = "On a Jetson, `apt list nvidia-jetpack` shows it."
_OWN_ROW = "`enginery targets` lists the catalogue; add your own rows under `catalogue:` in the config."


def resolve_platform(choice: PlatformChoice, additions: CatalogueAdditions | None = None) -> Platform:
    """Raises for a name that is wrong. A release that is too old resolves: only its builds fail."""
    catalogue = load_catalogue(additions)
    board_name, board = _board(catalogue, choice.board) if choice.board else (None, Board())
    if board.builder == "nvdla":
        return _nvdla(catalogue, choice, board_name, board)
    wanted = choice.release or (None if choice.tensorrt else board.last_release)
    release_name, release = _release(catalogue, wanted, board_name, board) if wanted else (None, None)
    version = choice.tensorrt or (release.tensorrt if release else None)
    if version is None:
        raise _no_version(catalogue, board_name, board)
    version, row = _tensorrt(catalogue, version)
    shared_memory = board.shared_memory or bool(release and release.shared_memory)
    if version == "rtx" and shared_memory and _is_embedded(catalogue, board):
        raise EngineryError(
            f"TensorRT-RTX's engines do not run on {board_name or release_name}.",
            "Remove `tensorrt: rtx`, and name the board's `release`.",
        )
    _refuse_newer_than_board(catalogue, board_name, board, version)
    return Platform(
        builder="rtx" if version == "rtx" else "tensorrt",
        tensorrt=None if version == "rtx" else version,
        board=board_name,
        release=release_name,
        compute_capability=board.compute_capability,
        dla_cores=board.dla_cores if board_name else _most_dla_cores(catalogue, release),
        shared_memory=shared_memory,
        memory=board.memory,
        deepstream=release.deepstream if release else None,
        precisions=board.precisions if board_name else USUAL_PRECISIONS,
        opset=row.opset if row else None,
        builds_for_dla=bool(row and _builds_for_dla(row, version, board_name)),
        operators=row.operators if row else (),
        upgrade=None if row else _upgrade(catalogue, board, release),
    )


def _is_embedded(catalogue: Catalogue, board: Board) -> bool:
    """Whether its TensorRT comes with its system. A DGX Spark shares its memory, but takes any."""
    return any(catalogue.releases[name].shared_memory for name in releases_for(catalogue, board))


def _builds_for_dla(row: TensorrtVersion, version: str, board_name: str | None) -> bool:
    has_patch = all(patch >= row.dla_from_patch for patch in numbers(version)[2:])
    return row.dla and has_patch and (not row.dla_boards or board_name in (None, *row.dla_boards))


def _refuse_newer_than_board(catalogue: Catalogue, name: str | None, board: Board, version: str) -> None:
    """Or the check would pass operators that the board can never have."""
    last = _row_for(catalogue, board.last_release) if board.last_release else None
    newest = catalogue.releases[last].tensorrt if last else version
    if numbers(version)[:1] > numbers(newest)[:1]:
        raise EngineryError(
            f"TensorRT '{version}' does not run on {name}, whose last release has {newest}.",
            f"Remove `tensorrt`, and set `release: {board.last_release}`.",
        )


def releases_for(catalogue: Catalogue, board: Board) -> list[str]:
    return [name for name, release in catalogue.releases.items() if _runs_on(release, board)]


def _runs_on(release: Release, board: Board) -> bool:
    return not release.socs or not board.soc or board.soc in release.socs


def _plain(name: str) -> str:
    """`JetPack 6.2`, `jetpack_6.2` and `jetpack-6.2` are one name."""
    return re.sub(r"[\s_-]", "", name.lower())


def _unknown(kind: str, wanted: str, suggestion: str) -> EngineryError:
    return EngineryError(f"There is no {kind} '{wanted}'.", f"{suggestion} {_OWN_ROW}")


def _board(catalogue: Catalogue, wanted: str) -> tuple[str, Board]:
    names = {_plain(alias): name for name, board in catalogue.boards.items() for alias in board.aliases}
    names |= {_plain(name): name for name in catalogue.boards}
    typed = re.sub(r"^nvidia|(developer|dev)kit$", "", _plain(wanted))
    name = names.get(_plain(wanted)) or names.get(typed) or names.get("jetson" + typed)
    if name is None:
        raise _unknown("board", wanted, suggest(wanted, catalogue.boards))
    return name, catalogue.boards[name]


def _family_and_version(name: str) -> tuple[str, tuple[int, ...]]:
    """`jetpack-4.6.x` is the family `jetpack` at the latest patch of 4.6. apt prints `6.2+b77`."""
    match = re.fullmatch(r"([a-z]+)(\d+(?:\.\d+)*)(\.x)?(?:\+?b\d+|ga)?", _plain(name))
    if not match:
        return _plain(name), ()
    return _SHORT.get(match[1], match[1]), numbers(match[2]) + ((999,) if match[3] else ())


def _row_for(catalogue: Catalogue, wanted: str) -> str | None:
    """The release's own row, or that of the latest earlier patch."""
    family, version = _family_and_version(wanted)
    earlier = []
    for name, release in catalogue.releases.items():
        row_family, row_version = _family_and_version(name)
        if row_family != family:
            continue
        if row_version == version or (len(row_version) > 2 and version[: len(row_version)] == row_version):
            return name
        if release.covers_patches and row_version[:2] == version[:2] and row_version < version:
            earlier.append((row_version, name))
    return max(earlier)[1] if earlier else None


def _release(catalogue: Catalogue, wanted: str, board_name: str | None, board: Board) -> tuple[str, Release]:
    fitting = releases_for(catalogue, board)
    family, version = _family_and_version(wanted)
    if family == "deepstream" and board.shared_memory and len(version) > 1:
        for name in fitting:
            if numbers(catalogue.releases[name].deepstream or "") == version:
                return name, catalogue.releases[name]
    row = _row_for(catalogue, wanted)
    if row is None:
        raise _no_release(wanted, fitting)
    if row not in fitting and family == "deepstream" and board.shared_memory:
        raise EngineryError(
            f"The catalogue has no release of {board_name} with '{wanted}'.",
            f"Name the board's own release: {', '.join(fitting)}. {_WHICH_JETPACK}",
        )
    if row not in fitting:
        raise EngineryError(f"{wanted} does not run on {board_name}.", f"Its releases: {', '.join(fitting)}.")
    is_patch = _family_and_version(row)[1] != version
    patch = ".".join("x" if part == 999 else str(part) for part in version)
    return f"{row.rpartition('-')[0] or family}-{patch}" if is_patch else row, catalogue.releases[row]


def _no_release(wanted: str, fitting: list[str]) -> EngineryError:
    family, version = _family_and_version(wanted)
    if family in ("l4t", "l", "r", "jetsonlinux") or _plain(wanted).startswith("l4t"):
        return EngineryError(
            f"'{wanted}' is a version of Jetson Linux.", f"Name its JetPack. {_WHICH_JETPACK}"
        )
    start = tuple(part for part in version if part != 999)
    within = [
        name
        for name in fitting
        if (row := _family_and_version(name))[0] == family and start and row[1][: len(start)] == start
    ]
    if within:
        return EngineryError(
            f"'{wanted}' is not one release, and an engine loads only on the one that built it.",
            f"Name yours in full: {', '.join(within)}.",
        )
    return _unknown("release", wanted, suggest(wanted, fitting))


def _tensorrt(catalogue: Catalogue, wanted: str) -> tuple[str, TensorrtVersion | None]:
    """The version without its build number, and its row. A version that is too old has none."""
    text = re.sub(r"^(tensorrt|trt)?[\s_-]*v?|\.x$|(-\d+)?\+cuda[\d.]+$", "", wanted)  # dpkg adds its CUDA
    if re.fullmatch(r"rtx([\s_-]*[\d.]+)?", text):
        return "rtx", catalogue.tensorrt["rtx"]
    if packed := re.fullmatch(r"(\d)(\d)(\d\d)|(\d\d)(\d\d)(\d\d)", text):  # trtexec prints v8502 and v100300
        text = ".".join(part for part in packed.groups() if part)
    version = numbers(text)[:3] if re.fullmatch(r"\d+(\.\d+){0,3}(\.post\d+)?", text) else ()
    if version and version < OLDEST_TENSORRT[:1]:
        return ".".join(map(str, version)), None
    minor = (*version, 0)[:2]
    rows = {(*numbers(name), 0)[:2]: row for name, row in catalogue.tensorrt.items() if name != "rtx"}
    same_major = [known for known in rows if known[0] == minor[0]]
    earlier = [known for known in same_major if known <= minor]
    # Only the newest major version can still grow new minor ones.
    if not earlier or (minor > max(same_major) and minor[0] < max(rows)[0]):
        raise _unknown("TensorRT", wanted, suggest(text, catalogue.tensorrt, 30))
    return ".".join(map(str, version)), rows[max(earlier)]


def _nvdla(catalogue: Catalogue, choice: PlatformChoice, name: str | None, board: Board) -> Platform:
    """A `tensorrt` version only sets the header of the calibration cache."""
    version = _tensorrt(catalogue, choice.tensorrt)[0] if choice.tensorrt else None
    if choice.release or version == "rtx":
        raise EngineryError(
            f"{name} has its own compiler, so it takes no '{choice.release or version}'.",
            "Remove that key. For the DLA of a Xavier or an Orin, name that board and set `dla: 0`.",
        )
    return Platform(builder="nvdla", tensorrt=version, board=name, precisions=board.precisions)


def _no_version(catalogue: Catalogue, board_name: str | None, board: Board) -> EngineryError:
    if board_name is None or not (board.shared_memory and _is_embedded(catalogue, board)):
        return EngineryError(
            "The target does not say which TensorRT it has.",
            'Give it `tensorrt: rtx`, a version such as `tensorrt: "10.3"`, or a `board` and its `release`.',
        )
    return EngineryError(
        f"{board_name} runs several releases, and an engine loads only on the one that built it.",
        f"Add `release:` with one of {', '.join(releases_for(catalogue, board))}. " + _WHICH_JETPACK,
    )


def _boards_of(catalogue: Catalogue, release: Release | None) -> list[Board]:
    return [board for board in catalogue.boards.values() if release and board.soc in release.socs]


def _most_dla_cores(catalogue: Catalogue, release: Release | None) -> int:
    """With no board named, the DLA is refused only where none of the release's boards has one."""
    return max((board.dla_cores for board in _boards_of(catalogue, release)), default=0)


def _upgrade(catalogue: Catalogue, board: Board, release: Release | None) -> str | None:
    """What to flash. With no board named, the release that all the candidates can run."""
    if board.last_release:
        return board.last_release
    lasts = [known.last_release for known in _boards_of(catalogue, release) if known.last_release]
    return min(lasts, key=_family_and_version, default=None)
