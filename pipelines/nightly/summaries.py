"""This module writes JUnit XML and Markdown, for the CI system that ran the night."""

import re
from collections import Counter
from xml.etree import ElementTree

from pipelines.report.report import Report
from pipelines.report.terminal import result_cells, size_text
from pipelines.report.verdict import verdict_of

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit_xml(report: Report) -> bytes:
    """One test case a build. A kit has not been built, so it counts as skipped."""
    suite = ElementTree.Element("testsuite", name=_xml(report.project or "enginery"))
    if report.error:
        case = ElementTree.SubElement(suite, "testcase", classname="enginery", name="run")
        _note(case, "error", report.error)
    for outcome in report.builds:
        seconds = f"{sum(stage.seconds for stage in outcome.stages):.3f}"
        name = f"{outcome.target}-{outcome.precision}"
        case = ElementTree.SubElement(suite, "testcase", classname=outcome.model, name=name, time=seconds)
        worse = [change.text for change in report.regressions if change.build == outcome.build.name]
        if outcome.error or worse:
            _note(case, "failure", outcome.error or "Regression: " + "; ".join(worse))
        elif outcome.status == "kit":
            _note(case, "skipped", "The kit has not been run and imported.")
        if outcome.warnings:
            ElementTree.SubElement(case, "system-out").text = _xml("\n".join(outcome.warnings))
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib.update({name: str(len(suite.findall(path))) for name, path in counts.items()})
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return bytes(ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True)) + b"\n"


def _note(case: ElementTree.Element, tag: str, text: str) -> None:
    ElementTree.SubElement(case, tag, message=_xml(text.splitlines()[0])).text = _xml(text)


def _xml(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)


def markdown(report: Report) -> str:
    counts = Counter(outcome.status for outcome in report.builds)
    lines = [f"# {_plain(report.project or 'Enginery')}: {'passed' if report.ok else 'failed'}", ""]
    lines += [", ".join(f"{count} {status}" for status, count in counts.items()) or "Nothing was built", ""]
    if report.errors:
        lines += ["## Failures", ""]
    for error in report.errors:
        # Indented text cannot close its block, as fenced text could.
        lines += [*(f"    {line}" for line in error.splitlines()), ""]
    if report.changes:
        listed = (f"- {'**Regression** ' * c.regression}{_plain(c.build)}: {c.text}" for c in report.changes)
        lines += ["## Changes", "", *listed, ""]
    if report.builds:
        heading = "| Build | Result | On a device | Accuracy (simulated) | Engine | Can I ship this? |"
        lines += ["## Builds", "", heading, "|---" * 6 + "|"]
    for outcome in report.builds:
        figures = outcome.figures
        size = size_text(figures["engine_bytes"]) if "engine_bytes" in figures else "-"
        cells = (_plain(outcome.build.name), *result_cells(outcome), size, _plain(verdict_of(outcome).text))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _plain(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&]|\b_|_\b)", r"\\\1", text)
