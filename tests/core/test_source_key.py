"""What a program's key depends on. Each program here is the main module of this process for a moment."""

import builtins
import importlib
import runpy
import sys
import time

import pytest

from steadytrain.core.data import source_key
from steadytrain.core.data.source_key import _scripts, _start_time

PROGRAM = """
from dataclasses import dataclass
from steadytrain.api import AdapterOptions, RunOptions
from steadytrain.core.data.source_key import source_key

@dataclass(kw_only=True)
class Options(AdapterOptions, RunOptions):
    own: str = ""

key = source_key(Options(**settings))
"""


@pytest.fixture
def key_of(tmp_path, monkeypatch, isolated_run):
    monkeypatch.setattr(source_key, "_scripts", _scripts)
    monkeypatch.setattr(sys, "orig_argv", ["python"])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for folder in ("", "elsewhere", "site-packages"):
        monkeypatch.syspath_prepend(tmp_path / folder)

    def key(start="", **settings):
        (tmp_path / "script.py").write_text(start + PROGRAM)
        importlib.invalidate_caches()
        try:
            return runpy.run_path(str(tmp_path / "script.py"), {"settings": settings}, "__main__")["key"]
        finally:
            sys.modules.pop("mine", None)

    return key


@pytest.mark.parametrize(
    ("file", "start"),
    [
        ("mine.py", "import mine"),
        ("mine.py", "def late():\n    from mine import x"),
        ("mine.py", "def late():\n    importlib.import_module('mine')"),
        ("mine.py", "__import__('mi' + 'ne')"),
        ("mine.py", "def late():\n    import helper"),
        ("elsewhere/mine/inner.py", "def late():\n    import mine.inner"),
        ("site-packages/mine/__init__.py", "import mine"),
        ("parts/patch.py", "def late():\n    runpy.run_path('parts/patch.py')"),
        ("settings.yaml", "SETTINGS = 'settings.yaml'"),
    ],
)
def test_a_module_of_the_users_counts_however_it_is_reached(key_of, tmp_path, file, start):
    (tmp_path / "helper.py").write_text("import mine")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("x = 1")
    first = key_of(start)
    (tmp_path / "unrelated.py").write_text("x = 1")
    assert key_of(start) == first
    (tmp_path / file).write_text("x = 2")
    assert key_of(start) != first


def test_options_count_if_the_script_declares_or_mentions_them(key_of):
    reader = "def read(options):\n    return options.seed, options.rank, options.learning_rate"
    assert key_of() == key_of(seed=5) != key_of(own="1")
    assert key_of(reader) == key_of(reader, rank=9, learning_rate=0.5) != key_of(reader, seed=5)


def test_weights_that_an_option_names_count_and_a_log_does_not(key_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "token.pt").write_text("one")
    first = key_of("LOG = 'log.txt'", own="token.pt")
    (tmp_path / "log.txt").write_text("a step")
    assert key_of("LOG = 'log.txt'", own="token.pt") == first
    (tmp_path / "token.pt").write_text("another")
    assert key_of("LOG = 'log.txt'", own="token.pt") != first


def test_words_that_the_script_takes_from_its_command_line_count(key_of, monkeypatch):
    def key(launcher, taken, left):
        monkeypatch.setattr(sys, "orig_argv", f"{launcher} script.py {taken} {left}".split())
        monkeypatch.setattr(sys, "argv", f"script.py {left}".split())
        return key_of()

    first = key("python", "--layer 1", "--rank 1 --seed 2")
    assert key("python3 -u", "--layer 1", "--rank 8") == first != key("python", "--layer 2", "--rank 1 --seed 2")


def test_variables_count_if_they_are_mentioned_and_the_same_on_all_ranks(key_of, monkeypatch):
    reader = "def read():\n    return os.environ['CLIP_SKIP'], os.environ['LOCAL_RANK']"
    first = key_of(reader)
    monkeypatch.setenv("UNRELATED", "1")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert key_of(reader) == first
    monkeypatch.setenv("CLIP_SKIP", "2")
    assert key_of(reader) != first


def test_a_program_that_runs_the_script_counts(key_of, tmp_path, monkeypatch):
    (tmp_path / "driver.py").touch()
    keys = {key_of()}
    for words in ([str(tmp_path / "driver.py")], ["-c", "one"], ["-c", "another"]):
        monkeypatch.setattr(sys, "orig_argv", ["python", *words])
        keys.add(key_of())
    assert len(keys) == 4


def test_a_program_without_a_file_shares_nothing(key_of, monkeypatch):
    assert key_of("del __file__") != key_of("del __file__")
    monkeypatch.setattr(builtins, "__IPYTHON__", True, raising=False)
    assert key_of() != key_of()


def test_a_program_that_was_edited_after_it_started_shares_nothing(key_of, monkeypatch):
    assert _start_time() <= time.time() + 1
    started = time.time() - 1
    monkeypatch.setattr(source_key, "_start_time", lambda: started)
    assert key_of() != key_of()
