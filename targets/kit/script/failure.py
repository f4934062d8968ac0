"""These are the builder's errors and exit statuses."""

FAILED = 1
CHECK_FAILED = 3
CRASHED = 4
TIMED_OUT = 5
ABANDONED = 6


class Failure(Exception):
    """A failure says why no engine came out. Without a fix, the caller looks for one in TensorRT's log."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix
