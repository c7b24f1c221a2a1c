"""All families in this folder. Only commands import this: a script brings the one family that it trains."""

import importlib
import pkgutil
from pathlib import Path

from steadytrain.diffusion.families.family import Family, imported_families


def known_families() -> dict[str, type[Family]]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return {family.name: family for family in imported_families()}
