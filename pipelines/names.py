"""The rule for names that become files and folders: models, targets, projects and versions."""

import re

NAME = r"\w[\w.+-]{0,63}"
NAME_RULE = "use up to 64 letters, digits and . _ + -, and start with a letter or digit"
RESERVED = ("release", "report.json", "report.html", "nightly.json", "junit.xml", "summary.md")


def without_passwords(text: str) -> str:
    """Takes the `user:password@` out of every URL."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
