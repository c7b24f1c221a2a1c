"""The rules that keep the package easy to follow, and easy for scripts/standalone.py to make into one file."""

import ast
import graphlib
import re
import sys
import tomllib
from collections import defaultdict
from importlib.metadata import packages_distributions

import pytest

from scripts.standalone import DEFINITIONS, IMPORTS, Module, imports_in
from tests.support.training import ROOT, run_command

MAY_IMPORT = {
    "core": {"core"},
    "diffusion": {"core", "diffusion"},
    "parler": {"core", "parler"},
    "api": {"core", "diffusion", "parler"},
    "compat": {"core", "diffusion", "parler", "compat"},
    "examples": {"api"},
}
# Within a layer, a folder or module imports only those after it. Any that is not listed comes last.
ORDER = {
    "core": ["loop", "tracking", "lora", "checkpoints", "engine", "models", "data", "cli"],
    "diffusion": [
        "controlnet",
        "paired",
        "flow_dreambooth",
        "dreambooth",
        "text_to_image",
        "forecast",
        "export",
        "generation",
        "families",
        "objectives",
        "encoders",
        "data",
        "pretrained",
    ],
    "parler": ["recordings", "training", "data", "cli", "modeling"],
}


def level_of(module_name):
    order, folder = ORDER[layer_of(module_name)], [*module_name.split("."), ""][2]
    return order.index(folder) if folder in order else len(order) if folder else -1


def layer_of(module_name):
    return module_name.partition(".")[2].partition(".")[0]


@pytest.fixture(scope="module")
def shipped():
    """Every module of the wheel, by name."""
    return {
        ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__"): Module(
            path
        )
        for package, folder in [("steadytrain", "src/steadytrain"), ("steadytrain.examples", "examples")]
        for path in (ROOT / folder).rglob("*.py")
    }


@pytest.fixture(scope="module")
def imports(shipped):
    """What each module imports, inside its functions too."""
    return {name: imports_in(ast.walk(module.tree)) for name, module in shipped.items()}


@pytest.fixture(scope="module")
def flattened(shipped):
    """The modules that can end up in a one-file script."""
    return {name: module for name, module in shipped.items() if layer_of(name) in MAY_IMPORT}


def test_imports_are_plain_and_absolute(flattened, imports):
    for module in flattened.values():
        module.require_plain_imports()
    assert not [(name, item) for name in imports for item in imports[name] if item.module.startswith(".")]


def test_a_name_is_imported_from_the_module_that_defines_it(flattened):
    indirect = [
        (name, item)
        for name, module in flattened.items()
        for item in module.imports
        if item.is_ours and layer_of(name) != "examples" and item.name not in flattened[item.module].definitions
    ]
    assert not indirect


def test_a_top_level_name_means_one_thing(flattened):
    meanings = defaultdict(set)
    for module_name, module in flattened.items():
        if layer_of(module_name) != "examples":
            for name in module.definitions.keys() - {"__all__"}:
                meanings[name].add(f"{module_name}.{name}")
            for item in module.imports:
                meanings[item.binds].add(item.target)
    assert not {name: found for name, found in meanings.items() if len(found) > 1}


def test_modules_only_import_and_define(flattened):
    """Flattening keeps the definitions that are used, so it would lose any other statement."""
    others = [
        f"{name}, line {statement.lineno}"
        for name, module in flattened.items()
        if layer_of(name) != "examples"
        for statement in module.tree.body[bool(ast.get_docstring(module.tree)) :]
        if not isinstance(statement, IMPORTS + DEFINITIONS) and statement not in module.definitions.values()
    ]
    assert not others


def test_imports_point_down_and_never_between_speech_and_images(flattened, imports):
    wrong = [
        f"{name} imports {item.module}"
        for name in flattened
        for item in imports[name]
        if item.is_ours and layer_of(item.module) not in MAY_IMPORT[layer_of(name)]
    ]
    assert not wrong


def test_a_folder_imports_only_those_below_it(flattened, imports):
    wrong = [
        f"{name} imports {item.module}"
        for name in flattened
        for item in imports[name]
        if item.is_ours and layer_of(item.module) == layer_of(name) in ORDER and level_of(item.module) < level_of(name)
    ]
    assert not wrong


def test_only_commands_import_the_list_of_families(flattened, imports):
    assert not [name for name in flattened for item in imports[name] if item.module.endswith("families.known")]


def test_what_is_true_of_one_family_is_not_known_elsewhere(flattened):
    marks = re.compile(r"StableDiffusion\w*Pipeline|SD3Transformer|UNet2DCondition|\"sd(xl|3)?\"|text_encoder_3")
    knowing = {name for name, module in flattened.items() if marks.search(module.path.read_text(encoding="utf-8"))}
    assert {name for name in knowing if layer_of(name) != "compat"} == {
        f"steadytrain.diffusion.families.{family}" for family in ("sd", "sdxl", "sd3")
    }


def test_the_command_starts_without_torch():
    program = "import sys, steadytrain.__main__; sys.exit('torch' in sys.modules)"
    assert run_command([sys.executable, "-c", program], expect=None).returncode == 0


def test_imports_form_no_cycle(imports):
    graph = {name: {item.module for item in items if item.is_ours} for name, items in imports.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)  # it raises on a cycle, and names it


def test_every_imported_library_is_a_declared_dependency(imports):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {re.split(r"[^\w-]", requirement)[0] for requirement in project["dependencies"]}
    libraries = {item.module.partition(".")[0] for items in imports.values() for item in items if not item.is_ours}
    providers = packages_distributions()
    undeclared = [
        library
        for library in libraries - sys.stdlib_module_names
        if not declared & {name.lower().replace("_", "-") for name in providers.get(library, [])}
    ]
    assert not undeclared
