import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import T5Config, T5EncoderModel
from transformers.models.t5.modeling_t5 import T5Block

from steadytrain.core.errors import InputError
from steadytrain.core.models.cpu_kernels import use_cpu_kernels
from steadytrain.diffusion.encoders import blockwise as t5_by_blocks
from steadytrain.diffusion.encoders.blockwise import T5ByBlocks
from tests.support.training import assert_identical

CONFIG = T5Config(
    vocab_size=50, d_model=256, d_kv=8, d_ff=256, num_layers=3, num_heads=4, feed_forward_proj="gated-gelu"
)


@pytest.fixture(scope="module", params=[torch.float32, torch.float16], ids=["stored in fp32", "stored in fp16"])
def shards(request, tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("t5")
    T5EncoderModel(CONFIG).to(request.param).save_pretrained(folder, max_shard_size="600KB")
    return sorted(folder.glob("*.safetensors"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_it_gives_the_whole_models_numbers_with_one_block_in_memory(device, shards, monkeypatch, dtype):
    tokens = torch.randint(50, (4, 9), generator=torch.Generator().manual_seed(0)).to(device)
    whole = T5EncoderModel.from_pretrained(shards[0].parent, dtype=dtype).to(device)
    use_cpu_kernels(whole)
    with torch.no_grad():
        expected = [whole(row)[0] for row in tokens.split(1)]
    by_blocks = T5ByBlocks(CONFIG.to_dict(), shards, dtype, torch.device(device))
    blocks, in_memory, forward = [], [], T5Block.forward

    def watched(block, *args, **kwargs):
        blocks.append(block)
        in_memory.append(sum(not next(seen.parameters()).is_meta for seen in set(blocks)))
        return forward(block, *args, **kwargs)

    monkeypatch.setattr(T5Block, "forward", watched)

    assert len(shards) > 1
    assert by_blocks.fits_its_files()
    for _ in range(2):
        torch.testing.assert_close(by_blocks(tokens), expected, rtol=0, atol=0)
    assert in_memory == [1] * 24


def test_rounds_and_pickled_weights_change_nothing(train, models, tmp_path, monkeypatch):
    reference = train("sd3", "reference", caption_column="text")
    base = shutil.copytree(models["sd3"], tmp_path / "base")
    run = {"pretrained_model_name_or_path": base, "caption_column": "text"}
    monkeypatch.setattr(t5_by_blocks, "STATE_BYTES_A_ROUND", 3 * 77 * 96 * 4)
    assert_identical(reference, train("sd3", "rounds", **run))

    weights = base / "text_encoder_3" / "model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    assert_identical(reference, train("sd3", "pickled", **run))


def test_a_missing_tensor_is_named(train, models, tmp_path):
    base = shutil.copytree(models["sd3"], tmp_path / "base")
    weights = base / "text_encoder_3" / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(weights).items() if ".wo." not in name}, weights)

    with pytest.raises(InputError, match=r"text_encoder_3 .* lacks weights: .*wo\.weight"):
        train("sd3", pretrained_model_name_or_path=base)
