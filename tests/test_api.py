"""The public names are frozen and described, and a script that misuses them is told how."""

import ast
import importlib
import json
import re

import pytest

from steadytrain.api import InputError, Run, parse_options
from steadytrain.api.images import SD, open_text_to_image_data
from steadytrain.core.options.fields import option_types
from tests.support.signatures import require_compatible
from tests.support.training import ROOT, script_module

DOCUMENTED = set(re.findall(r"\w+", " ".join(re.findall("`(.*?)`", (ROOT / "docs/api.md").read_text()))))
OF_OTHER_LIBRARIES = {
    "config",
    "exists",
    "get",
    "optim",
    "parameters",
    "prediction_type",
    "to",
    "type",
    "view",
}  # words that classes of ours use too
RECORDED = json.loads((ROOT / "tests/data/api.json").read_text())


@pytest.mark.parametrize("module", RECORDED)
def test_the_names_are_the_recorded_ones(module):
    """Add a new name to the record. None may leave it, and no signature may lose a parameter."""
    imported = importlib.import_module(module)
    assert sorted(imported.__all__) == sorted(name for name in RECORDED[module] if "." not in name)
    require_compatible(imported, RECORDED[module])


@pytest.mark.parametrize("module", RECORDED)
def test_the_reference_page_describes_each_name(module):
    section = (ROOT / "docs/api.md").read_text().partition(f"## `{module}`\n")[2].partition("\n## ")[0]
    assert not set(importlib.import_module(module).__all__) - set(re.findall(r"`(\w+)", section))


def test_the_scripts_use_only_names_of_that_page():
    """A pasted script must outlive an upgrade."""
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    own = set(re.findall(r"(?m)^(?:    def |    | +self\.)(\w+)(?:\(|: | = )", source))
    for path in (ROOT / "examples").glob("*/[!_]*.py"):
        tree = ast.parse(path.read_bytes())
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        module = importlib.import_module(f"steadytrain.examples.{path.parent.name}.{path.stem}")
        flags = {*option_types(module.Options), "__post_init__"}
        undocumented = (used & own) - flags - DOCUMENTED - OF_OTHER_LIBRARIES
        assert not undocumented, path


def test_the_record_freezes_no_other_names():
    assert not {name for names in RECORDED.values() for name in names if name.rpartition(".")[2] not in DOCUMENTED}


@pytest.fixture
def options(flags):
    return parse_options(script_module("lora").Options, flags())


def test_options_are_read_only_inside_a_run(options):
    with Run(options), pytest.raises(InputError, match=r"sets options\.learning_rate inside"):
        options.learning_rate = 1
    options.learning_rate = 1
    assert options.learning_rate == 1


def test_a_call_out_of_order_names_the_missing_one(options):
    def names(call):
        return pytest.raises(InputError, match=re.escape(call))

    with names("with Run(options) as run"):
        SD(Run(options).runtime, options)
    with Run(options) as run:
        model = SD(run.runtime, options)
        adapters, data = model.create_adapters(run), open_text_to_image_data(run, model)
        with names("run.plan(samples)"):
            model.precompute(run, data)
        run.plan(data.training)
        with names("model.attach(adapters)"):
            run.prepare(adapters)
        with names("run.prepare("):
            next(run.steps())
        model.attach(adapters)
        run.prepare(adapters)
        with names("for step in run.steps()"):
            run.update()
        steps = run.steps()
        next(steps)
        with names("run.backward(loss_of, batch)"):
            run.update()
        with names("without `run.update()`"):
            next(steps)
