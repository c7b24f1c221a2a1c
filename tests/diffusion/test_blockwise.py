import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel, T5Config, T5EncoderModel
from transformers.models.t5.modeling_t5 import T5Block

from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.models.cpu_kernels import use_cpu_kernels
from steadytrain.diffusion.encoders import blockwise, text
from steadytrain.diffusion.families.known import known_families
from steadytrain.diffusion.pretrained.converting import StoredTensors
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
    by_blocks = blockwise.EncoderByBlocks(lambda: T5EncoderModel(CONFIG), shards, dtype, torch.device(device))
    blocks, in_memory, forward = [], [], T5Block.forward

    def watched(block, *args, **kwargs):
        blocks.append(block)
        in_memory.append(sum(not next(seen.parameters()).is_meta for seen in set(blocks)))
        return forward(block, *args, **kwargs)

    monkeypatch.setattr(T5Block, "forward", watched)

    assert len(shards) > 1
    assert by_blocks.fits_its_files()
    for _ in range(2):
        torch.testing.assert_close(
            [states for (states,) in by_blocks.encode(text.final_states, tokens.split(1))], expected, rtol=0, atol=0
        )
    assert in_memory == [1] * 24


def open_family(base, name, tmp_path, precision="no", device="cpu", **options):
    runtime = Runtime.local(precision, device)
    return known_families()[name].from_pretrained(base, runtime, cache_dir=str(tmp_path / "cache"), **options)


def watch_reads(monkeypatch):
    names, mapped = [], StoredTensors.mapped
    monkeypatch.setattr(StoredTensors, "mapped", lambda stored, name: names.append(name) or mapped(stored, name))
    return names


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize(
    ("name", "states", "depth"), [("flux2_klein", [9, 18, 27], 27), ("z_image", [-2], 2), ("qwen_image", [-1], 2)]
)
def test_a_language_model_is_read_once_and_no_deeper_than_its_states(
    device, models, tmp_path, monkeypatch, name, states, depth, precision
):
    model, texts = open_family(models[name], name, tmp_path, precision, device), ["a cat", "a far longer caption", ""]
    encoder, whole = model.encoders["text_encoder"], model.pipeline.load("text_encoder", model.runtime.dtype).to(device)
    reads = watch_reads(monkeypatch)
    monkeypatch.delattr(PreTrainedModel, "from_pretrained")

    encoder.encode_ahead(texts)

    assert len(reads) == len(set(reads))
    assert {int(part) for read in reads for part in read.split(".") if part.isdigit()} == set(range(depth))
    assert not [read for read in reads if "visual" in read or "lm_head" in read]
    for caption in texts:
        ids, mask = encoder._tokenize([caption])
        hidden = whole(input_ids=ids, attention_mask=mask, output_hidden_states=True).hidden_states
        expected = torch.cat([hidden[layer] for layer in states], dim=-1)[:, 34 if name == "qwen_image" else 0 :]
        torch.testing.assert_close(encoder([caption])[0], expected, rtol=0, atol=0)


def test_layers_are_found_under_the_names_of_a_model_with_a_head(models, tmp_path):
    base = shutil.copytree(models["z_image"], tmp_path / "base")  # as Z-Image is published
    weights = base / "text_encoder" / "model.safetensors"
    save_file({f"model.{name}": tensor.clone() for name, tensor in load_file(weights).items()}, weights)
    renamed, original = (open_family(folder, "z_image", tmp_path) for folder in (base, models["z_image"]))

    torch.testing.assert_close(renamed.encode_text(["a"]), original.encode_text(["a"]), rtol=0, atol=0)
    assert not renamed.runtime.loaded


def test_only_many_unforeseen_texts_bring_the_model_in_and_then_without_its_unread_layers(
    models, tmp_path, monkeypatch
):
    monkeypatch.setattr(text, "MOST_STRAY_TEXTS", 1)
    model = open_family(models["z_image"], "z_image", tmp_path)
    by_blocks = model.encode_text(["a"])
    assert not model.runtime.loaded

    model.encode_text(["b"])
    assert len(model.runtime.loaded["text_encoder"].layers) == 2
    uncached = open_family(models["z_image"], "z_image", tmp_path, no_cache=True)
    torch.testing.assert_close(uncached.encode_text(["a"]), by_blocks, rtol=0, atol=0)


def test_texts_hold_one_state_each_and_share_the_position_bias(shards, monkeypatch):
    by_blocks, held = (
        blockwise.EncoderByBlocks(lambda: T5EncoderModel(CONFIG), shards, torch.float32, torch.device("cpu")),
        {},
    )
    remember = by_blocks._remember
    monkeypatch.setattr(by_blocks, "_remember", lambda *args: held.update({id(args[1]): args[1]}) or remember(*args))
    [states for (states,) in by_blocks.encode(text.final_states, torch.arange(36).view(4, 9).split(1))]

    storages = {item.untyped_storage() for item in tree_leaves(held) if isinstance(item, torch.Tensor)}
    assert sorted(size for item in storages if (size := item.nbytes() // 4) > 1) == [4 * 9 * 9] + [9 * 256] * 4


@pytest.mark.slow
def test_rounds_and_pickled_weights_change_nothing(train, models, tmp_path, monkeypatch):
    reference = train("sd3", "reference", caption_column="text")
    base = shutil.copytree(models["sd3"], tmp_path / "base")
    run = {"pretrained_model_name_or_path": base, "caption_column": "text"}
    monkeypatch.setattr(blockwise, "STATE_BYTES_A_ROUND", 3 * 77 * 96 * 4)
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
