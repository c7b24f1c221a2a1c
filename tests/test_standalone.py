"""scripts/standalone.py, and the other way to use a script with no install: beside a copy of the package."""

import ast
import re
import shutil
import sys
import textwrap

import pytest

from scripts import standalone
from tests.support.environments import Environment
from tests.support.speech import tiny_parler, write_clips
from tests.support.training import ROOT, SCRIPTS, as_flags, assert_identical, run_command, script_path, train_in_process

OUR_SETTINGS = f"--config={ROOT / 'pyproject.toml'}"
SMALL_PACKAGE = {
    "__init__.py": "from steadytrain.shapes import area\n",
    "numbers.py": '''\
        """Constants."""

        import math

        # Half a turn.
        HALF_TURN = math.pi
        UNUSED_NUMBER = 7
        ''',
    "shapes.py": '''\
        """Round things."""

        import json
        from functools import cache

        from steadytrain.numbers import HALF_TURN


        def unused_function():
            return json.dumps(1)
            # A remark on the unused function.


        @cache
        def area(radius: "Length"):
            json = max(radius, 0)  # a local name, not the module
            return round(HALF_TURN * json**2)


        Length = float
        ''',
}


def flatten(script, destination):
    standalone.main([str(script), str(destination)])
    return destination


def ruff(*arguments):
    return run_command([sys.executable, "-m", "ruff", *arguments, "--no-cache"], expect=None)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standalone")
    return {trainer: flatten(script_path(trainer), folder / script_path(trainer).name) for trainer in SCRIPTS}


@pytest.fixture
def own_script(tmp_path):
    """Write a script beside a small package of our name."""
    (tmp_path / "steadytrain").mkdir()
    for name, text in SMALL_PACKAGE.items():
        (tmp_path / "steadytrain" / name).write_text(textwrap.dedent(text))

    def write(text):
        (tmp_path / "mine.py").write_text(textwrap.dedent(text), encoding="utf-8")
        return tmp_path / "mine.py"

    return write


@pytest.mark.parametrize("settings", [OUR_SETTINGS, "--isolated"], ids=["our settings", "no settings"])
@pytest.mark.parametrize("command", ["check", "format --check"])
def test_copies_pass_ruff(copies, command, settings):
    done = ruff(*command.split(), settings, *copies.values())
    assert done.returncode == 0, done.stdout


def test_copies_need_their_ruff_comments_only_under_other_settings(copies, tmp_path):
    for copy in copies.values():
        text, removed = re.subn(r"(?m)^# (fmt: off|ruff: noqa).*\n", "", copy.read_text(encoding="utf-8"))
        assert removed == 2
        (tmp_path / copy.name).write_text(text, encoding="utf-8")
    for command in (["check"], ["format", "--diff"]):
        done = ruff(*command, OUR_SETTINGS, tmp_path)
        assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("trainer", SCRIPTS)
def test_a_copy_is_the_script_and_what_it_uses(copies, trainer):
    text, script = (path.read_text(encoding="utf-8") for path in (copies[trainer], script_path(trainer)))
    tree = ast.parse(text)
    assert ast.get_docstring(tree) == ast.get_docstring(ast.parse(script))
    assert text.endswith(script[script.index("\ndef main(") :])
    assert "\n# steadytrain.core.loop.run\n" in text
    assert not [item for item in standalone.imports_in(ast.walk(tree)) if item.is_ours]

    defined, read = set(), set()
    for statement in tree.body:
        own = set(standalone.names_defined(statement))
        defined |= own
        read |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)} - own
    assert defined - read == {"WithoutHubKernel"}  # which the statement that defines it also installs


def test_only_what_is_used_is_kept_with_its_comments(own_script, tmp_path):
    script = own_script("from steadytrain import area\n\nprint(area(2))\n")
    copy = flatten(script, tmp_path / "elsewhere" / "one.py")
    text = copy.read_text()
    assert "\nimport math\nfrom functools import cache\n" in text
    assert "# steadytrain.numbers\n# Constants.\n" in text
    assert "# Half a turn.\nHALF_TURN" in text
    assert "Length = float" in text
    assert "unused" not in text.lower()
    assert "import json" not in text
    assert run_command([sys.executable, "-S", copy]).stdout == "13\n"


def test_an_edited_script_keeps_its_order_and_its_comments(own_script, tmp_path):
    script = own_script('''\
        #!/usr/bin/env python
        """Mine."""
        from __future__ import annotations
        import os; os.environ["RADIUS"] = "2"
        import math as m  # for the floor
        # Why I need this.
        from steadytrain.shapes import (
            area,
        )
        import sys
        sys.path.insert(0, os.path.dirname(__file__) + "/lab")
        from lab_code import EXTRA
        from steadytrain.numbers import HALF_TURN

        print(area(int(os.environ["RADIUS"])) + m.floor(HALF_TURN) + EXTRA)
        # Voilà.
        ''')
    (tmp_path / "out" / "lab").mkdir(parents=True)
    (tmp_path / "out" / "lab" / "lab_code.py").write_text("EXTRA = 100")
    copy = flatten(script, tmp_path / "out" / "one.py")
    text = copy.read_text(encoding="utf-8")
    assert text.startswith('#!/usr/bin/env python\n"""Mine."""\n')
    assert text.index('os.environ["RADIUS"] = "2"') < text.index("import math")
    assert all(comment in text for comment in ["# for the floor", "# Why I need this.", "# Voilà."])
    assert run_command([sys.executable, "-S", copy]).stdout == "116\n"


@pytest.mark.parametrize("line", ["HALF_TURN = None", "cache = None", "import cmath as math"])
def test_the_script_keeps_a_name_that_the_package_uses_too(own_script, tmp_path, line):
    outputs = []
    for text in ("", line):
        script = own_script(f"from steadytrain.shapes import area\n{text}\nprint(area(2))\n")
        outputs.append(run_command([sys.executable, "-S", flatten(script, tmp_path / "one.py")]).stdout)
    assert outputs[0] == outputs[1] == "13\n"


def test_an_edited_trainer_brings_what_it_newly_imports(copies, tmp_path):
    addition = "from steadytrain.parler import ParlerTTS\n\nTEACHER = ParlerTTS\n\n\n@dataclass"
    (tmp_path / "mine.py").write_text(script_path("lora").read_text().replace("\n\n@dataclass", addition, 1))
    copy = flatten(tmp_path / "mine.py", tmp_path / "one.py")
    assert "class ParlerTTS(" in copy.read_text(encoding="utf-8")
    assert "class ParlerTTS(" not in copies["lora"].read_text(encoding="utf-8")
    done = ruff("check", "--isolated", "--select=F", copy)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("area = 1", r"`area` is both defined in \S+mine.py and defined in \S+shapes.py.*rename"),
        ("for round in range(3): pass", "`round` is both defined in .* built-in"),
        ("import steadytrain.shapes", "has `import steadytrain.shapes`. Only the form"),
        ("from steadytrain.shapes import *", "Only the form"),
        ("from steadytrain.shapes import area as size", "Only the form"),
        ("def later():\n    from steadytrain.shapes import area", "Only the form"),
        ("from steadytrain.shapes import volume", r"imports volume, which \S+shapes.py does not define"),
        ("from steadytrain.solids import volume", r"solids\.py"),
        ("import sys; sys.path.pop()", "line 2: give the import a line of its own"),
        ("def (", r"mine\.py, line 2"),
    ],
)
def test_what_cannot_be_flattened_is_refused(own_script, tmp_path, capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        flatten(own_script(f"from steadytrain.shapes import area\n{line}\n"), tmp_path / "one.py")
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "one.py").exists()


def test_the_script_is_never_overwritten(own_script):
    script = own_script("from steadytrain.shapes import area\n")
    done = run_command([sys.executable, "-S", standalone.__file__, script, script], expect=2)
    assert "is the script itself" in done.stdout
    assert script.read_text() == "from steadytrain.shapes import area\n"


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lora", "full", "sdxl", "sd3"])
def test_an_image_copy_trains_the_same_weights(copies, environment, flags, train, tmp_path, trainer):
    packaged = train(trainer, "packaged", random_flip=True)
    own_cache = tmp_path / "cache"  # so that the copy does its own encoding
    environment.run(environment.python, copies[trainer], *flags(trainer, random_flip=True, cache_dir=own_cache))
    assert_identical(tmp_path / "out", packaged)


@pytest.mark.slow
def test_the_speech_copy_trains_the_same_weights_with_a_spawned_worker(copies, environment, tmp_path):
    settings = {
        "model_name_or_path": tiny_parler(tmp_path / "model", dropout=0.1),
        "train_dataset_name": write_clips(tmp_path / "clips"),
        "per_device_train_batch_size": 2,
        "max_steps": 2,
        "learning_rate": 1e-3,
        "seed": 1,
        "report_to": "none",
    }
    train_in_process("parler", as_flags(settings | {"output_dir": tmp_path / "packaged"}))
    spawned = environment.spawn_workers()
    settings |= {"output_dir": tmp_path / "out", "cache_dir": tmp_path / "cache", "dataloader_num_workers": 1}
    environment.run(environment.python, copies["parler"], *as_flags(settings))
    assert spawned.exists()
    assert_identical(tmp_path / "out", tmp_path / "packaged")


@pytest.mark.slow
def test_a_script_runs_beside_a_copy_of_the_package(environment, flags, train, tmp_path):
    shutil.copytree(ROOT / "src" / "steadytrain", tmp_path / "project" / "steadytrain")
    script = shutil.copy(script_path("lora"), tmp_path / "project")
    environment.run(environment.python, script, *flags())
    assert_identical(tmp_path / "out", train(name="packaged"))
