"""This module tells an object store's passing faults from its lasting ones, and retries the first kind."""

import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from converters.errors import EngineryError, TransientError
from pipelines.config.names import without_passwords

T = TypeVar("T")

WAITS = (0.25, 0.5, 1, 2, 4, 8)
"""The longest pause before each further try, in seconds."""

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# S3 gives these a 4xx status, though they only say that this one transfer went wrong.
_PASSING_CODES = (
    "BadDigest",
    "IncompleteBody",
    "NoSuchUpload",
    "OperationAborted",
    "RequestTimeout",
    "XAmzContentChecksumMismatch",
    "XAmzContentSHA256Mismatch",
)
_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
_ACCESS = f"{_KEYS} They must be allowed to list, read, write and delete in the bucket."
_ADDRESS = "Check its address (for S3, also AWS_ENDPOINT_URL and AWS_DEFAULT_REGION)."
# By S3's error code, the HTTP status, or the class of the client's error, whose package may be absent.
_FIXES = {
    "ExpiredToken": "Renew your credentials.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "507": "Free some space in the store (`enginery gc` trims it).",
    "401": _ACCESS,
    "403": _ACCESS,
    "PermissionError": _ACCESS,
    "NoCredentialsError": _KEYS,
    "PartialCredentialsError": _KEYS,
    "ProfileNotFound": _KEYS,
    "SSLCertVerificationError": "Name the server's certificate authority in AWS_CA_BUNDLE.",
    "ParamValidationError": _ADDRESS,
}


def retried(url: str, request: Callable[[], T]) -> T:
    """The result of a request to the store at `url`. A missing object stays a FileNotFoundError."""
    waits = iter(WAITS)
    while True:
        try:
            return request()
        except Exception as error:  # each kind of store raises its client's own errors
            status, code = _answer(error)
            passing = status in _PASSING_STATUSES or code in _PASSING_CODES
            if isinstance(error, FileNotFoundError) and not passing:
                raise
            classes = (type(cause).__name__ for cause in _causes(error))
            fix = next(filter(None, map(_FIXES.get, (code, str(status), *classes))), None)
            # An answer of 200 whose body then broke off, or no answer at all, is a fault of the link.
            if not passing and (fix or status >= 300):
                cause = f"The store {url} refused the request: {error}"
                raise EngineryError(without_passwords(cause), fix or _ADDRESS) from error
            if (wait := next(waits, None)) is None:
                cause = f"The store {url} cannot be reached, in {len(WAITS) + 1} tries: {error!r}"
                raise TransientError(without_passwords(cause), f"{_ADDRESS} Then run again.") from error
        time.sleep(random.uniform(wait / 2, wait))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _answer(error: Exception) -> tuple[int, str]:
    """The HTTP status and S3's error code, if the server answered."""
    for cause in (error, error.__cause__):
        if isinstance(response := getattr(cause, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, response.get("Error", {}).get("Code", "")
    return 0, ""
