"""A nightly run is a build, and its comparison with the history in the store."""

from collections import defaultdict
from dataclasses import dataclass

from pipelines.nightly.changes import Past, changes_of, moved_on
from pipelines.plan.steps import Plan
from pipelines.report.outcome import Outcome
from pipelines.report.report import Report
from pipelines.session import Epilogue
from pipelines.store.hashing import digest_of
from pipelines.store.store import Store


@dataclass
class CompareWithHistory(Epilogue):
    accept: bool
    nightly = True

    def run(self, report: Report, plan: Plan, store: Store) -> None:
        report.changes = []
        for name, outcomes in _by_record(report).items():
            before = _history(name, store)
            after = dict(before)
            for outcome in outcomes:
                past = before.get(outcome.build.name)
                changes = list(changes_of(outcome, past))
                if self.accept and not outcome.error:
                    changes = [change._replace(regression=False) for change in changes]
                regressed = any(change.regression for change in changes)
                after[outcome.build.name] = moved_on(past, outcome, self.accept, regressed)
                report.changes += changes
            if after != before:
                store.write(name, {build: past._asdict() for build, past in after.items()})

    def is_done(self, report: Report, plan: Plan, store: Store) -> bool:
        """Whether the history knows every build, as it is now, from a good night."""
        report.changes = []
        for name, outcomes in _by_record(report).items():
            history = _history(name, store)
            for outcome in outcomes:
                past = history.get(outcome.build.name)
                if past is None or past.failed or any(c.regression for c in changes_of(outcome, past)):
                    return False
                if moved_on(past, outcome, self.accept, regressed=False).good != past.good:
                    return False
        return True


def _by_record(report: Report) -> dict[str, list[Outcome]]:
    by_record = defaultdict(list)
    for outcome in report.builds:
        by_record[f"nightly/{digest_of([outcome.build.config.scope, outcome.model])}"].append(outcome)
    return by_record


def _history(record: str, store: Store) -> dict[str, Past]:
    return {build: Past(**past) for build, past in (store.read(record) or {}).items()}
