"""This module renders report.html, one page that needs no other file and runs no script."""

from collections import Counter
from pathlib import Path

from pipelines.report.layout import version_of
from pipelines.report.outcome import Outcome
from pipelines.report.report import UNFINISHED, Report
from pipelines.report.terminal import accuracy_text, device_text, result_word, size_text
from pipelines.store.hashing import digest_of
from pipelines.store.memo import Memo, stamp
from pipelines.version import VERSION

_TEMPLATES = Path(__file__).with_name("templates")


UNFINISHED_PAGE = f"""<!doctype html>
<meta charset="utf-8">
<title>Not finished</title>
<h1>{UNFINISHED}</h1>
<p class="soft">
Enginery {VERSION}
</p>
"""


def page(report: Report, memo: Memo | None) -> str:
    if memo is None:
        return _render(report)
    builds = [(version_of(outcome), outcome.stages) for outcome in report.builds]
    shown = [report.project, report.error, report.changes, report.release, builds]
    code = sorted(map(stamp, [*_TEMPLATES.iterdir(), *_TEMPLATES.parent.glob("*.py")]))
    return memo.remember(f"page:{report.out.absolute()}", digest_of([shown, code]), lambda: _render(report))


def _render(report: Report) -> str:
    import jinja2

    from pipelines.report import plots

    loader = jinja2.FileSystemLoader(_TEMPLATES)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(accuracy=accuracy_text, device=device_text, result=result_word, size=size_text)
    models: dict[str, list[Outcome]] = {}
    failures: dict[str, list[Outcome]] = {}
    for outcome in report.builds:
        models.setdefault(outcome.model, []).append(outcome)
        if outcome.error:
            failures.setdefault(outcome.error, []).append(outcome)
    return environment.get_template("report.html").render(
        report=report,
        version=VERSION,
        models=models,
        failures=list(failures.values()),
        targets=list(dict.fromkeys(outcome.target for outcome in report.builds)),
        counts=Counter(outcome.status for outcome in report.builds),
        unrun=sum(outcome.status == "built" and not outcome.verified for outcome in report.builds),
        plots=plots,
    )
