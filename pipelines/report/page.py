"""This module renders report.html, one page that needs no other file and runs no script."""

from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from pipelines.report.layout import version_of
from pipelines.report.outcome import Outcome
from pipelines.report.report import UNFINISHED, Report
from pipelines.report.terminal import accuracy_text, device_text, result_word, size_text
from pipelines.report.verdict import ANSWERS, verdict_of
from pipelines.store.hashing import digest_of
from pipelines.store.memo import Memo, stamp
from pipelines.version import VERSION

_TEMPLATES = Path(__file__).with_name("templates")
# These keep the page of a large matrix to a few megabytes.
_PICTURED_PLANS, _LOSING_CLASSES = 12, 8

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
        return _render(report, _Photos(None, []))
    builds = [(version_of(outcome), outcome.stages) for outcome in report.builds]
    shown = [report.project, report.error, report.changes, report.release, builds]
    code = sorted(map(stamp, [*_TEMPLATES.iterdir(), *_TEMPLATES.parent.glob("*.py")]))
    name, photos = f"page:{report.out.absolute()}", _Photos(memo, code)
    return memo.remember(name, digest_of([shown, code]), lambda: _render(report, photos))


class _Photos(NamedTuple):
    """The pictures are remembered apart from the page, which a rerun changes without needing NumPy."""

    memo: Memo | None
    code: list[str]

    def as_fed(self, outcome: Outcome) -> list[str]:
        return self._made("as_fed", outcome)

    def differences(self, outcome: Outcome) -> list[list[str]]:
        return self._made("differences", outcome)

    def _made(self, kind: str, outcome: Outcome) -> list[Any]:
        def make() -> list[Any]:
            return list(getattr(import_module("pipelines.report.pictures"), kind)(outcome))

        name, version = f"{kind}:{outcome.folder.absolute()}", digest_of([version_of(outcome), self.code])
        return self.memo.remember(name, version, make) if self.memo else make()


def _render(report: Report, photos: _Photos) -> str:
    import jinja2

    from pipelines.report import plots

    loader = jinja2.FileSystemLoader(_TEMPLATES)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(accuracy=accuracy_text, device=device_text, result=result_word, size=size_text)
    environment.filters.update(losers=_losers, percent="{:.1%}".format)
    models: dict[str, list[Outcome]] = {}
    failures: dict[str, list[Outcome]] = {}
    for outcome in report.builds:
        models.setdefault(outcome.model, []).append(outcome)
        if outcome.error:
            failures.setdefault(outcome.error, []).append(outcome)
    verdicts = ((outcome, verdict_of(outcome)) for outcome in report.builds)
    ranked = sorted(verdicts, key=lambda pair: -list(ANSWERS).index(pair[1].answer))
    differing = {o.plan_key: o for o in reversed(report.builds) if o.differences}
    return environment.get_template("report.html").render(
        report=report,
        version=VERSION,
        models=models,
        failures=list(failures.values()),
        verdicts=dict(ranked),
        # A release is for passing on, and the photos are the user's.
        photos=None if report.release else photos,
        pictured=list(differing.values())[-_PICTURED_PLANS:],
        counts=Counter(outcome.status for outcome in report.builds),
        unrun=sum(outcome.status == "built" and not outcome.verified for outcome in report.builds),
        plots=plots,
    )


def _losers(outcome: Outcome) -> list[dict[str, Any]]:
    """Of two classes that lose as much, the one with more examples comes first."""
    losing = [each for each in outcome.metric.get("classes", ()) if each.get("source", 0) > each["build"]]
    return sorted(losing, key=lambda each: (each["build"] - each["source"], -each["support"]))[
        :_LOSING_CLASSES
    ]
