"""This module puts a cause and a fix to errors that were raised without them."""

import errno

from converters.errors import EngineryError

INTERRUPTED = "\nInterrupted. Finished stages are kept; run again to go on."

_FULL = (
    "Free some space on that disk (`enginery gc` trims the store) and run again. Finished stages are kept."
)
_FIXES = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EFBIG: "Raise the limit on file size (ulimit -f), or use another disk.",
    errno.EACCES: "Check the permissions, or choose another --out or --store.",
    errno.EROFS: "Choose an --out and a --store that can be written.",
}


def explained(error: BaseException) -> EngineryError:
    if isinstance(error, EngineryError):
        return error
    if isinstance(error, OSError) and error.strerror:
        where = f": {error.filename2 or error.filename}" if error.filename else ""
        return EngineryError(f"{error.strerror}{where}", _FIXES.get(error.errno or 0, "Check that path."))
    if isinstance(error, MemoryError):
        return EngineryError("Memory ran out.", "Free some, or run fewer workers.")
    cause = f"Unexpected {type(error).__name__}: {str(error)[:2000]}"
    return EngineryError(cause, "This is likely a fault in Enginery. The log holds the traceback.")
