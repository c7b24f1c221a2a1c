"""Reading and writing the published layouts."""

import contextlib
import json
import shutil

import pytest
import soundfile
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from steadytrain.core.errors import InputError
from steadytrain.parler import ParlerTTS
from steadytrain.parler.modeling.assets import ParlerAssets
from steadytrain.parler.modeling.tensors import PretrainedFiles
from steadytrain.parler.modeling.tokenizer import CopiedTokenizer
from tests.support.speech import GOLDEN, TEXT_INPUTS, edit_json, letter_tokenizer, tiny_parler


def assert_same_tensors(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["v1", "v1_old_spelling", "rope_gqa"])
def test_a_saved_model_has_the_tensors_and_settings_that_it_came_with(name, tmp_path):
    ParlerTTS.from_pretrained(GOLDEN / name).save_pretrained(tmp_path)

    assert_same_tensors(load_file(tmp_path / "model.safetensors"), load_file(GOLDEN / name / "model.safetensors"))
    assert safe_open(tmp_path / "model.safetensors", "pt").metadata() == {"format": "pt"}
    saved, original = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path, GOLDEN / name))
    assert saved.pop("decoder").items() >= original.pop("decoder").items()
    assert saved == original
    for file in [*(GOLDEN / name).glob("*token*"), *(GOLDEN / name).glob("*.model")]:
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()


def test_saving_over_the_source(tmp_path):
    folder = tiny_parler(tmp_path / "model")
    model = ParlerTTS.from_pretrained(folder)
    model.save_pretrained(folder)
    model.save_pretrained(folder)
    assert_same_tensors(load_file(folder / "model.safetensors"), load_file(GOLDEN / "v1/model.safetensors"))


def test_a_model_with_a_compiled_part_is_saved_under_the_usual_names(tmp_path):
    model = ParlerTTS.from_pretrained(GOLDEN / "v1")
    model.decoder = torch.compile(model.decoder, backend="eager")
    model.save_pretrained(tmp_path)
    assert_same_tensors(load_file(tmp_path / "model.safetensors"), load_file(GOLDEN / "v1/model.safetensors"))


@pytest.mark.parametrize("keyword", [{"torch_dtype": torch.bfloat16}, {"dtype": "bfloat16"}])
def test_the_idioms_of_parler_tts(keyword):
    model = ParlerTTS.from_pretrained(GOLDEN / "v1", **keyword)
    assert model.embed_prompts.weight.dtype == torch.bfloat16
    assert model.config.sampling_rate == 44_100


@pytest.mark.parametrize(
    "setting", [{"activation_function": "nope"}, {"num_attention_heads": 0}, {"ffn_dim": "8"}, {"num_codebooks": 10}]
)
def test_an_impossible_decoder_is_refused_by_the_name_of_the_setting(setting, tmp_path):
    with pytest.raises(InputError, match=next(iter(setting))):
        ParlerTTS.from_pretrained(tiny_parler(tmp_path / "model", **setting))


def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path):
    folder = tiny_parler(tmp_path / "model")
    for name in ("tokenizer.json", "spiece.model"):
        (folder / name).unlink()
    with pytest.raises(InputError, match="has no vocabulary"):
        ParlerTTS.from_pretrained(folder)


def test_shards_and_the_other_name_of_the_t5_embedding(tmp_path):
    folder = tiny_parler(tmp_path / "model")
    tensors = load_file(GOLDEN / "v1/model.safetensors")
    tensors["text_encoder.encoder.embed_tokens.weight"] = tensors.pop("text_encoder.shared.weight")
    shard_of = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (folder / "model.safetensors").unlink()

    model = ParlerTTS.from_pretrained(folder)
    assert_same_tensors(model.state_dict(), ParlerTTS.from_pretrained(GOLDEN / "v1").state_dict())
    assert model.text_encoder.shared.weight is model.text_encoder.encoder.embed_tokens.weight

    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(InputError, match="model-00002-of-00002"):
        ParlerTTS.from_pretrained(folder)


def test_a_model_on_the_hub_is_found_in_the_hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--someone--voice", "a" * 40
    tiny_parler(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)

    assert ParlerTTS.from_pretrained("someone/voice", cache_dir=str(tmp_path)).config.decoder.num_codebooks == 9
    with pytest.raises(InputError, match="someone/else is not a folder, and cannot be fetched"):
        ParlerTTS.from_pretrained("someone/else", cache_dir=str(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["audio_encoder"].update(model_type="encodec"), "EnCodec"),
        (lambda config: config.pop("decoder"), "not a Parler-TTS model"),
        (lambda config: config["decoder"].update(num_hidden_layers=3), r"missing: decoder\.model\.decoder\.layers\.2"),
        (lambda config: config["decoder"].update(num_hidden_layers=1), "unexpected: "),
        (lambda config: config["decoder"].update(ffn_dim=8), r"wrong shape.*\[64, 32\], not \[8, 32\]"),
        (lambda config: config["decoder"].update(num_key_value_heads=3), "multiple of its num_key_value_heads"),
        (lambda config: config.update(vocab_size=16), "--prompt_tokenizer_name"),
    ],
)
def test_a_model_that_cannot_work_is_refused(change, message, tmp_path):
    edit_json(tiny_parler(tmp_path / "model") / "config.json", change)
    with pytest.raises(InputError, match=message):
        ParlerTTS.from_pretrained(tmp_path / "model")


def test_a_cut_file_is_named(tmp_path):
    weights = tiny_parler(tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100_000])
    with pytest.raises(InputError, match=r"model\.safetensors cannot be read"):
        ParlerTTS.from_pretrained(weights.parent)


@pytest.mark.parametrize("layout", ["v1", "rope_gqa"])  # with embeddings for as many tokens as the prompt's, and not
def test_descriptions_use_the_text_encoders_tokenizer_when_the_prompt_has_its_own(layout, tmp_path):
    folder, encoder = tiny_parler(tmp_path / "model", layout), letter_tokenizer(tmp_path / "encoder")
    edit_json(folder / "config.json", lambda config: config["text_encoder"].update(_name_or_path=str(encoder)))
    expected = [
        AutoTokenizer.from_pretrained(encoder)("a b").input_ids,
        ParlerTTS.from_pretrained(GOLDEN / "v1").assets.tokenizers.prompt.encode("a b"),
    ]
    assert expected[0] != expected[1]

    ParlerTTS.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    shutil.rmtree(encoder)
    tokenizers = ParlerTTS.from_pretrained(tmp_path / "saved").assets.tokenizers.both()
    assert [tokenizer.encode("a b") for tokenizer in tokenizers] == expected


@pytest.mark.parametrize(
    ("layout", "is_t5s", "is_named", "serves"),
    [
        ("v1", True, True, True),
        ("v1", False, True, False),
        ("rope_gqa", True, True, False),
        ("rope_gqa", False, False, False),
    ],
)
def test_the_prompts_tokenizer_stands_in_only_if_it_is_the_encoders(layout, is_t5s, is_named, serves, tmp_path):
    folder = tiny_parler(tmp_path / "model", layout)
    if is_named:
        edit_json(
            folder / "config.json", lambda file: file["text_encoder"].update(_name_or_path=str(tmp_path / "gone"))
        )
    if not is_t5s:
        CopiedTokenizer(letter_tokenizer(tmp_path / "letters")).save(folder)
    tokenizers = ParlerAssets.read(PretrainedFiles(str(folder))).tokenizers
    with contextlib.nullcontext() if serves else pytest.raises(InputError, match="--description_tokenizer_name"):
        assert tokenizers.both()[0].files == tokenizers.prompt.files
    assert ParlerAssets.read(PretrainedFiles(str(folder)), str(folder)).tokenizers.description  # if it is named


def test_speaking_without_a_tokenizer_says_what_to_name():
    with pytest.raises(InputError, match="prompt_tokenizer="):
        ParlerTTS.from_pretrained(GOLDEN / "v1_old_spelling").speak("Hello.", "A man.")


@pytest.mark.parametrize("layout", ["v1", "rope_gqa"])
def test_a_new_model_from_a_text_encoder_and_a_codec(layout, tmp_path):
    donor = ParlerTTS.from_pretrained(GOLDEN / layout)
    donor.text_encoder.save_pretrained(tmp_path / "t5")
    donor.assets.tokenizers.prompt.save(tmp_path / "t5")
    (tmp_path / "dac").mkdir()
    (tmp_path / "dac/config.json").write_text(json.dumps(donor.codec.config))
    save_file(donor.codec.tensors, tmp_path / "dac/model.safetensors")

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "ffn_dim": 8}
    ParlerTTS.from_parts(tmp_path / "t5", tmp_path / "dac", **sizes).save_pretrained(tmp_path / "new")
    model = ParlerTTS.from_pretrained(tmp_path / "new")

    assert_same_tensors(model.text_encoder.state_dict(), donor.text_encoder.state_dict())
    assert model.codec.fingerprint == donor.codec.fingerprint
    expected = load_file(GOLDEN / layout / "expected.safetensors")
    loss = model(*(expected[name] for name in TEXT_INPUTS), expected["labels"]).loss
    assert loss.item() == pytest.approx(torch.tensor(128.0).log().item(), abs=0.05)  # no token is favoured yet


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_sentence_becomes_a_wav_file(dtype, tmp_path):
    model = ParlerTTS.from_pretrained(GOLDEN / "rope_gqa", dtype=dtype)
    audio = model.speak("Hello there.", "A calm voice.", do_sample=False, max_length=14, min_new_tokens=14)
    soundfile.write(tmp_path / "hello.wav", audio, model.sampling_rate)
    assert soundfile.info(tmp_path / "hello.wav").frames == 10 * 512
