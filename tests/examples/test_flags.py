"""Each script keeps upstream's flags with upstream's defaults, and every flag that it has ever released."""

import dataclasses
import json
import re

import pytest

from steadytrain.core.options.fields import option_rules, option_types
from steadytrain.core.options.parser import parse_options
from tests.support.training import ROOT, SCRIPTS, script_module, script_path


def recorded(trainer):
    """Flags with their defaults: `upstream`, those whose default we `changed`, and those `added`. Never remove one.

    test_defaults.py has the defaults that depend on other flags or on the data.
    """
    return json.loads((ROOT / "tests/data/flags" / f"{script_path(trainer).stem}.json").read_text())


def defaults(options_class):
    fields = (field for field in dataclasses.fields(options_class) if field.init)
    return {options_class.flag(f.name): None if f.default is dataclasses.MISSING else f.default for f in fields}


@pytest.mark.parametrize("trainer", SCRIPTS)
def test_the_flag_list_is_frozen(trainer):
    options_class, flags = script_module(trainer).Options, recorded(trainer)
    accepted = {f"--{name}" for name in (*options_class.IGNORED_FLAGS, *options_class.REFUSED_FLAGS)}

    assert defaults(options_class).keys() | accepted == flags["upstream"].keys() | flags["added"].keys()
    assert defaults(options_class) == {
        flag: value
        for flag, value in (flags["upstream"] | flags["added"] | flags["changed"]).items()
        if flag not in accepted
    }


@pytest.mark.parametrize("trainer", SCRIPTS)
def test_help_is_grouped_and_explains_every_flag(trainer, capsys):
    options_class = script_module(trainer).Options
    with pytest.raises(SystemExit, match="0"):
        parse_options(options_class, ["--help"])

    printed = capsys.readouterr().out
    assert len(re.findall(r"^[A-Z][^\n]*:$", printed, re.MULTILINE)) >= 7
    assert all(f"  {flag} " in printed for flag in defaults(options_class))
    assert all(option_rules(options_class, name).help.endswith(".") for name in option_types(options_class))
