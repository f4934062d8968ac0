"""This module writes a run's reports into out/, so that they always describe the latest run."""

import contextlib

from converters.errors import EngineryError
from pipelines.errors import explained
from pipelines.report import parts
from pipelines.report.out_folder import opened
from pipelines.report.page import UNFINISHED_PAGE, page
from pipelines.report.report import UNFINISHED, Report
from pipelines.store.atomic import json_bytes
from pipelines.store.hashing import digest_of
from pipelines.store.memo import Memo

_REPORTS = ("report.html", "report.json")
_SUMMARIES = ("junit.xml", "summary.md")


def publish(report: Report, memo: Memo | None = None) -> None:
    """Writes those reports whose names are free, and then raises if the user has a file under one."""
    with opened(report.out) as folder:
        folder.recognise_reports()
        whole = parts.merged(report)
        names = [*(name for name in _SUMMARIES if whole.nightly or name in folder.files), *_REPORTS]
        foreign = [name for name in names if folder.is_foreign(name)]
        if foreign:
            whole.error = str(folder.refusal(foreign))
        folder.update({name: _render(name, whole, memo) for name in names if name not in foreign})
        report.notes += [f"You had edited a report. Your copy is now {path}." for path in folder.set_aside]
    if foreign:
        raise folder.refusal(foreign)


def publish_final(report: Report, memo: Memo | None) -> None:
    """A report that cannot be written fails the run."""
    try:
        publish(report, memo)
    except (EngineryError, OSError) as error:
        report.error = report.error or f"The reports could not be written. {explained(error)}"
        with contextlib.suppress(EngineryError, OSError):  # some of them may say that the run passed
            publish(Report(report.out, error=report.error, nightly=report.nightly, task=report.task))


def _render(name: str, report: Report, memo: Memo | None) -> bytes:
    if name == "report.json":
        summary = report.summary()
        if memo is None:
            return json_bytes(summary)
        # Python indents JSON far more slowly than it hashes it, and a rerun has the same summary.
        name, version = f"summary:{report.out.absolute()}", digest_of(summary)
        return memo.remember(name, version, lambda: json_bytes(summary).decode()).encode()
    if name == "report.html":
        text = UNFINISHED_PAGE if report.error == UNFINISHED and not report.builds else page(report, memo)
        return text.encode(errors="backslashreplace")
    from pipelines.nightly.summaries import junit_xml, markdown

    return junit_xml(report) if name == "junit.xml" else markdown(report).encode(errors="backslashreplace")
