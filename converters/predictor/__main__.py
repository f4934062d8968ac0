"""This is `python3 -m predictor`, in a build's folder."""

import sys
from pathlib import Path

from .command import main

if __name__ == "__main__":
    sys.exit(main(Path(__file__).absolute().parent.parent))
