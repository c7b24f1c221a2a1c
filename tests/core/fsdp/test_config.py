"""Each setting of accelerate's `fsdp_config` works, says that it has no effect, or is refused."""

import json
import os
import sys

import pytest
from accelerate.commands.launch import launch_command_parser

from steadytrain.core.engine.accelerator import take_over_fsdp
from steadytrain.core.engine.fsdp_config import REFUSED_FSDP_SETTINGS, FsdpConfig, read_fsdp_config
from steadytrain.core.errors import InputError
from tests.core.fsdp.conftest import fsdp
from tests.support.image_models import tiny_unet
from tests.support.training import (
    assert_alike,
    free_port,
    run_command,
    script_path,
)


@pytest.mark.slow
def test_a_config_file_of_accelerate_shards_on_a_cpu_and_class_images_are_made_in_shards(flags, train, tmp_path):
    settings = {"fsdp_version": 2, "fsdp_cpu_ram_efficient_loading": True, "fsdp_state_dict_type": "SHARDED_STATE_DICT"}
    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP", "num_processes": 2}
    config |= {"main_process_ip": "127.0.0.1", "main_process_port": free_port(), "fsdp_config": settings}
    (tmp_path / "fsdp.json").write_text(json.dumps(config))
    run = {"with_prior_preservation": True, "class_prompt": "a thing", "num_class_images": 3, "sample_batch_size": 1}
    run |= {"train_text_encoder": True}  # which transformers would leave empty on the second rank
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", tmp_path / "fsdp.json"]

    arguments = flags("sd3", train_batch_size=1, class_data_dir=tmp_path / "two", **run)
    output = run_command(
        [*launch, script_path("sd3"), *arguments], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ).stdout

    assert output.count("parameters of the SD3Transformer2DModel over 2 devices") == 2
    assert "fsdp_state_dict_type has no effect" in output
    assert_alike(tmp_path / "out", train("sd3", "alone", class_data_dir=tmp_path / "one", **run))
    two, one = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("two", "one"))
    assert len(two) == 3
    assert two == one


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"version": 1}, "FSDP1 is not supported. Set fsdp_version: 2"),
        ({"offload_params": "true"}, "fsdp_offload_params: true is not supported"),
        ({"activation_checkpointing_offload": "true"}, "fsdp_activation_checkpointing_offload: true is not"),
        ({"sharding_strategy": "NO_SHARD"}, "fsdp_sharding_strategy: NO_SHARD is not supported"),
        ({"reshard_after_forward": "sometimes"}, "fsdp_reshard_after_forward must be true or false"),
        ({"auto_wrap_policy": "NO_WRAP"}, "fsdp_auto_wrap_policy: NO_WRAP is not supported"),
        ({"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": "many"}, "must be a whole number"),
        ({"ignored_modules": "("}, "fsdp_ignored_modules must be a regular expression"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(train, monkeypatch, settings, message):
    for name, value in fsdp(**settings).items():
        monkeypatch.setenv(name, value)

    with pytest.raises(InputError, match=message):
        train("full")


@pytest.mark.parametrize(
    ("settings", "is_hybrid", "reshards"),
    [
        ({"sharding_strategy": "FULL_SHARD"}, False, True),
        ({"sharding_strategy": "shard_grad_op"}, False, False),
        ({"sharding_strategy": "HYBRID_SHARD"}, True, True),
        ({"sharding_strategy": 4, "reshard_after_forward": "false"}, True, False),
        ({"sharding_strategy": "_HYBRID_SHARD_ZERO2", "reshard_after_forward": "true"}, True, False),
        ({"sharding_strategy": "None", "reshard_after_forward": "hybrid_shard"}, True, True),
    ],
)
def test_fsdp1s_strategies_are_read_by_name_or_number(monkeypatch, settings, is_hybrid, reshards):
    for name, value in fsdp(**settings).items():
        monkeypatch.setenv(name, value)

    config = read_fsdp_config()

    assert (config.is_hybrid, config.reshard_after_forward) == (is_hybrid, reshards)


def test_every_setting_of_the_launcher_is_read_and_the_unused_ones_say_so(monkeypatch, capsys):
    unused = {"backward_prefetch": "BACKWARD_PRE", "forward_prefetch": "true", "use_orig_params": "false"}
    unused |= {"sync_module_states": "false", "state_dict_type": "SHARDED_STATE_DICT", "min_num_params": "7"}
    unused |= {"cpu_ram_efficient_loading": "true"}
    honoured = {"version", "reshard_after_forward", "auto_wrap_policy", "transformer_layer_cls_to_wrap"}
    honoured |= {"activation_checkpointing", "ignored_modules", "sharding_strategy"}
    for name, value in fsdp(**unused).items():
        monkeypatch.setenv(name, value)

    with take_over_fsdp() as config:
        assert os.environ["ACCELERATE_USE_FSDP"] == "false"

    output = capsys.readouterr().out
    assert config is None
    assert "no effect on one process" in output
    assert all(f"fsdp_{name} has no effect" in output for name in unused)
    offered = {name[5:] for name in vars(launch_command_parser().parse_args(["x"])) if name.startswith("fsdp_")}
    assert offered <= {*unused, *honoured, *REFUSED_FSDP_SETTINGS}


def test_blocks_are_chosen_by_class_or_size_and_a_wrong_name_is_refused():
    unet = tiny_unet()

    def kinds(**settings):
        return {type(block).__name__ for block in FsdpConfig(**settings).fitted_to([unet]).blocks(unet)}

    assert kinds() >= {"BasicTransformerBlock", "ResnetBlock2D"}
    assert kinds(block_classes=("Attention", "ModuleList")) == {"Attention"}  # a list is never called
    assert kinds(block_size=10**8) == set()
    assert kinds(block_size=1) >= {"Linear", "Conv2d", "GroupNorm"}
    with pytest.raises(InputError, match=r"has no Resnetblock\. Did you mean ResnetBlock2D\?"):
        FsdpConfig(block_classes=("Resnetblock",)).fitted_to([unet])
    with pytest.raises(InputError, match="no module's whole name matches 'conv'"):
        FsdpConfig(ignored_modules="conv").fitted_to([unet])
