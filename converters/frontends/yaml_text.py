"""This module writes values as YAML on one line, so that a comment can follow them."""

import json
import re
from collections.abc import Mapping
from typing import Any

_WORDS = ("null", "true", "false", "yes", "no", "on", "off")


def flow(value: Any) -> str:
    """Text is quoted wherever YAML could read it as anything else."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(flow, value))}]"
    if isinstance(value, float):
        return f"{value:.9g}"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"(\.*/|[A-Za-z_])[\w./@-]*", value, re.ASCII) and value.lower() not in _WORDS:
        return value
    return json.dumps(value, ensure_ascii=not value.isprintable())
