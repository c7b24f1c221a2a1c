"""`steadytrain check` from a clone, with nothing installed but what the checked script needs.

    python scripts/check.py train.py --its_flags

It runs on Python 3.8 and torch 2.0 or later.
"""

import argparse
import sys
from pathlib import Path
from types import ModuleType


def main() -> None:
    # The package's own __init__ needs a newer Python.
    package = sys.modules["steadytrain"] = ModuleType("steadytrain")
    package.__path__ = [str(Path(__file__).resolve().parents[1] / "src" / "steadytrain")]
    from steadytrain.check.arguments import add_arguments

    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_arguments(parser)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
