"""The package as users get it: from a wheel or a git URL, in a new environment outside the checkout."""

import zipfile

import pytest

from tests.support.environments import Environment
from tests.support.training import SCRIPTS, accelerate_launch, assert_identical

pytestmark = pytest.mark.slow

LORA_MODULE = "steadytrain.examples.text_to_image.train_text_to_image_lora"


@pytest.fixture(params=["wheel", "git"])
def installed(request, repository, tmp_path):
    environment = Environment(tmp_path / "environment")
    environment.install(request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{repository.as_uri()}")
    return environment


def shipped_files(repository):
    """Everything under the two source folders, by the name that it should have once installed."""
    return {
        f"{package}/{path.relative_to(repository / folder).as_posix()}"
        for package, folder in [("steadytrain", "src/steadytrain"), ("steadytrain/examples", "examples")]
        for path in (repository / folder).rglob("*.py" if folder == "examples" else "*")
        if path.is_file()
    }


def test_the_wheel_holds_the_package_the_scripts_and_nothing_else(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == shipped_files(repository)
    assert names >= {f"steadytrain/examples/{script}.py" for script in SCRIPTS.values()}
    assert any(name.startswith("steadytrain/commands/demo/assets/") and name.endswith(".safetensors") for name in names)


def test_the_package_and_its_command_are_installed(installed, repository):
    where = installed.run(installed.python, "-c", "import steadytrain.examples as examples; print(examples.__file__)")
    assert where.startswith(str(installed.packages))
    assert all((installed.packages / name).is_file() for name in shipped_files(repository))
    for command in ([installed.programs / "steadytrain"], [installed.python, "-m", "steadytrain"]):
        assert "--output_dir" in installed.run(*command, "demo", "--help")


@pytest.mark.parametrize(("installed", "workers"), [("wheel", 1), ("git", 0)], indirect=["installed"])
def test_a_launched_trainer_gives_the_same_weights_with_or_without_spawned_workers(
    installed, workers, flags, train, tmp_path
):
    spawned = installed.spawn_workers()
    arguments = flags(random_flip=True, dataloader_num_workers=workers, cache_dir=tmp_path / "cache")
    installed.run(installed.python, *accelerate_launch()[1:], "-m", LORA_MODULE, *arguments)
    assert spawned.exists() == bool(workers)
    assert_identical(tmp_path / "out", train(name="checkout", random_flip=True))
