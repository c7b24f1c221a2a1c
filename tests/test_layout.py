"""The rules that keep the package easy to follow."""

import graphlib
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.support.files import imported_modules
from tests.support.training import ROOT, run_command

MAY_IMPORT = {
    "core": {"core"},
    "diffusion": {"core", "diffusion", "isolation"},
    "parler": {"core", "parler"},
    "api": {"core", "diffusion", "parler"},
    "examples": {"api"},
    "isolation": {"isolation"},
    "check": {"check", "isolation"},  # so that it runs in other people's environments
    "commands": {"commands", "check", "core", "diffusion", "parler"},
}
# Within a layer, a folder or module imports only those after it. Any that is not listed comes last.
ORDER = {
    "core": [
        "loop",
        "uploads",
        "tracking",
        "lora",
        "checkpoints",
        "engine",
        "models",
        "data",
        "options",
        *("checkpoints.reading", "checkpoints.manifest", "checkpoints.evaluations", "checkpoints.names"),  # no torch
    ],
    "diffusion": [
        "trainers",
        "dry_run",
        "forecast",
        "finish",
        "card",
        "class_images",
        "validation",
        "weights",
        "families",
        "generation",
        "kohya.export",
        "objectives",
        "encoders",
        "data",
        "pretrained",
    ],
    "parler": ["recordings", "training", "data", "options", "modeling"],
}


def level_of(module_name):
    order, path = ORDER[layer_of(module_name)], ".".join(module_name.split(".")[2:])
    places = (place for place, entry in enumerate(order) if f"{path}.".startswith(f"{entry}."))
    return max(places, key=lambda place: len(order[place]), default=len(order)) if path else -1


def layer_of(module_name):
    return module_name.partition(".")[2].partition(".")[0]


def is_ours(module_name):
    return module_name.partition(".")[0] == "steadytrain"


@pytest.fixture(scope="module")
def shipped():
    """The path of every module of the wheel, by name."""
    return {
        ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__"): path
        for package, folder in [("steadytrain", "src/steadytrain"), ("steadytrain.examples", "examples")]
        for path in (ROOT / folder).rglob("*.py")
    }


@pytest.fixture(scope="module")
def imports(shipped):
    return {name: imported_modules(path) for name, path in shipped.items()}


@pytest.fixture(scope="module")
def own_imports(imports):
    """Pairs of a module and one of ours that it imports."""
    return [(name, item) for name, items in imports.items() for item in items if is_ours(item) and layer_of(item)]


def test_imports_are_absolute(imports):
    """`steadytrain copy` follows them by name."""
    assert not [(name, item) for name in imports for item in imports[name] if item.startswith(".")]


def test_imports_point_down_and_never_between_speech_and_images(own_imports):
    layered = [(name, item) for name, item in own_imports if layer_of(name) in MAY_IMPORT]
    assert not [(name, item) for name, item in layered if layer_of(item) not in MAY_IMPORT[layer_of(name)]]


def test_a_folder_imports_only_those_below_it(own_imports):
    within = [(name, item) for name, item in own_imports if layer_of(item) == layer_of(name) in ORDER]
    assert not [(name, item) for name, item in within if level_of(item) < level_of(name)]


def test_only_commands_import_the_list_of_families(own_imports):
    assert {layer_of(name) for name, item in own_imports if item.endswith("families.known")} == {"commands"}


def test_what_is_true_of_one_family_is_not_known_elsewhere(shipped):
    marks = re.compile(r"StableDiffusion\w*Pipeline|SD3Transformer|UNet2DCondition|\"sd(xl|3)?\"|text_encoder_3")
    knowing = {name for name, path in shipped.items() if marks.search(path.read_text(encoding="utf-8"))}
    assert {name for name in knowing if layer_of(name) not in ("commands", "check") and ".kohya." not in name} == {
        f"steadytrain.diffusion.families.{family}" for family in ("sd", "sdxl", "sd3")
    }


def test_the_command_starts_without_torch():
    program = "import sys, steadytrain.__main__; sys.exit('torch' in sys.modules)"
    assert run_command([sys.executable, "-c", program], expect=None).returncode == 0


def test_fsdp_and_deepspeed_are_imported_only_by_a_run_that_uses_them(shipped, own_imports):
    engines = {f"steadytrain.core.engine.{name}" for name in ("fsdp", "shards", "deepspeed", "deepspeed_sections")}
    backends = "steadytrain.core.engine.backends"
    assert {name for name, item in own_imports if item in engines} - engines == {backends}
    assert not re.search(r"^from .*\.(fsdp|shards|deepspeed) ", shipped[backends].read_text(), re.M)


def test_imports_form_no_cycle(shipped):
    graph = {name: set(filter(is_ours, imported_modules(path, late=False))) for name, path in shipped.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)  # it raises on a cycle, and names it


def test_every_imported_library_is_a_declared_dependency(imports):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {re.split(r"[^\w-]", requirement)[0] for requirement in project["dependencies"]}
    libraries = {item.partition(".")[0] for items in imports.values() for item in items if not is_ours(item)}
    providers = packages_distributions()
    undeclared = [
        library
        for library in libraries - sys.stdlib_module_names
        if not declared & {name.lower().replace("_", "-") for name in providers.get(library, [])}
    ]
    assert not undeclared


def test_no_code_that_trains_reads_frames_closures_or_bytecode(shipped):
    marks = re.compile(r"_getframe|currentframe|walk_stack|extract_stack|inspect\.stack|f_locals|__closure__|co_code")
    reading = {name for name, path in shipped.items() if marks.search(path.read_text(encoding="utf-8"))}
    assert set(map(layer_of, reading)) <= {"check"}
