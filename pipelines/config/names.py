"""This module has the rules for names that become files and folders, and for those of secret values.

Also the names whose values are secret.
"""

import re

NAME = r"\w[\w.+-]{0,63}"
NAME_RULE = "use up to 64 letters, digits and . _ + -, and start with a letter or digit"
RESERVED = ("release", "report.json", "report.html", "nightly.json", "junit.xml", "summary.md")
SECRET = r"(?i:pass(?:word|wd)|pwd|secret|token|credentials?|signature|(?:api|access|secret)[_-]?key)\b"
"""How the name of an argument, variable or parameter ends if its value must not be shown."""


def without_passwords(text: str) -> str:
    """Takes out of every URL its `user:password@`, and the value of a parameter such as `token=`."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(rf"([?&][\w-]*?{SECRET}=)[^&\s]*", r"\1", text)
