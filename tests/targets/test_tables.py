"""A lowering or a rule that is missing from its table would never run, and nothing else would say so."""

import inspect
import pkgutil
from collections.abc import Iterator
from importlib import import_module

from targets.check import report, rules
from targets.check.blocker import Blocker
from targets.lowering import operators
from targets.lowering.rewrite import REWRITES
from targets.lowering.table import LOWERINGS


def modules_of(package):
    return [
        import_module(f"{package.__name__}.{each.name}") for each in pkgutil.iter_modules(package.__path__)
    ]


def test_every_lowering_is_in_the_table():
    declared = {each for module in modules_of(operators) for each in REWRITES[module.__name__]}
    assert declared == set(LOWERINGS)


def test_every_rule_is_in_the_table():
    declared = {
        f"{module.__name__}:{name}"
        for module in modules_of(rules)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if not name.startswith("_") and function.__annotations__.get("return") == Iterator[Blocker]
    }
    assert declared == set(report._RULES)
