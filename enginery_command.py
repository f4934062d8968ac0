"""This module starts the `enginery` command. It stands alone, since a user's module can hide our packages."""

import importlib.util
import os
import sys


def hidden_package(beside: str) -> str | None:
    """The message for a module that Python finds in place of one of ours, which lie beside this path."""
    home = os.path.dirname(os.path.realpath(beside))
    for name in ("converters", "targets", "pipelines"):
        spec = importlib.util.find_spec(name)
        found = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
        if found and os.path.realpath(found) != os.path.join(home, name, "__init__.py"):
            return (
                f"Your module {found.removesuffix('/__init__.py')} hides Enginery's own `{name}` package.\n"
                "Fix: Rename it, or keep its folder off PYTHONPATH and run from another folder."
            )
    return None


def main() -> int:
    if message := hidden_package(__file__):
        print(f"Error: {message}", file=sys.stderr)
        return 1
    from pipelines.cli import main

    return main()
