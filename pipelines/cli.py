"""This module is the `enginery` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from converters.errors import EngineryError
from pipelines.errors import INTERRUPTED, explained
from pipelines.version import VERSION

# Only the chosen command's module is imported: some of them load ML libraries.
COMMANDS = {
    "init": "inspect a model and write a config for it",
    "build": "build engines from a model or a config; with neither, the packaged example",
    "run": "run a build on pictures or video, and draw what it finds",
    "check": "report what would stop a build on each target, with no GPU",
    "explain": "give the cause and the fix for a trtexec, DeepStream or builder log",
    "why": "say which stages would run again, and what changed",
    "targets": "list the known boards and releases",
    "import": "take back a kit that was run on the board",
    "nightly": "build the whole matrix and compare it with the accepted figures",
    "worker": "take steps of other machines' runs",
    "release": "write a locked, reproducible archive",
    "verify": "check a release archive, or build it again and compare",
    "gc": "trim the store by age or size",
    "schema": "print the config's JSON Schema",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="enginery", description="Turns trained models into TensorRT engines."
    )
    parser.add_argument("--version", action="version", version=f"enginery {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if arguments[:1] == [name]:
            file = "import_kit" if name == "import" else name
            module = importlib.import_module(f"pipelines.commands.{file}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(arguments or ["--help"])
    try:
        return int(args.run(args))
    except BrokenPipeError:  # as in `enginery targets | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (EngineryError, OSError) as error:
        print(f"Error: {explained(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(INTERRUPTED, file=sys.stderr)
        return 130
