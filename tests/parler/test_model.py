"""The model against what parler-tts computes from the same checkpoints."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from steadytrain.core.errors import InputError
from steadytrain.parler import ParlerTTS
from steadytrain.parler.modeling.delay_pattern import LABEL_PADDING, delay_codes, inputs_and_targets, undelay_codes
from steadytrain.parler.modeling.tokenizer import pad_token_rows
from tests.support.speech import GOLDEN, TEXT_INPUTS
from tests.support.watching import count_operators


@pytest.fixture(params=["v1", "v1_old_spelling", "rope_gqa"])
def golden(request):
    expected = load_file(GOLDEN / request.param.removesuffix("_old_spelling") / "expected.safetensors")
    return ParlerTTS.from_pretrained(GOLDEN / request.param), expected


def texts_of(expected, rows=slice(None)):
    return {name: expected[name][rows] for name in TEXT_INPUTS}


def assert_within(found, expected, tolerance):
    torch.testing.assert_close(found.cpu(), expected.cpu(), atol=tolerance, rtol=0)


def test_logits_and_losses(golden, device):
    model, expected = golden
    batch = {name: expected[name].to(device) for name in [*TEXT_INPUTS, "labels"]}
    model.to(device)
    output, summed = model(**batch), model(**batch, loss_reduction="sum")

    assert_within(model.condition(*list(batch.values())[:4]).memory, expected["encoder_hidden_states"], 1e-5)
    assert_within(output.logits, expected["logits"], 1e-4)
    assert_within(output.loss, expected["loss"], 1e-5)
    assert_within(output.per_codebook_losses, expected["per_codebook_losses"], 1e-5)
    torch.testing.assert_close(summed.loss.cpu(), expected["loss_sum"])
    torch.testing.assert_close(summed.per_codebook_losses.cpu(), expected["per_codebook_losses_sum"])


@pytest.mark.parametrize("loss_only", [False, True])
def test_gradients(golden, loss_only):
    model, expected = golden
    loss = model(**texts_of(expected), labels=expected["labels"], loss_only=loss_only).loss
    loss.backward()

    assert_within(loss, expected["loss"], 1e-5)
    gradients = {name.removeprefix("grad."): value for name, value in expected.items() if name.startswith("grad.")}
    assert len(gradients) == 4
    for name, gradient in gradients.items():
        assert_within(model.get_parameter(name).grad, gradient, 1e-5)


def test_loss_only_spends_nothing_on_padding(golden):
    model, expected = golden
    rows = []
    model.decoder.stack.layers[0].fc1.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    model(**texts_of(expected), labels=expected["labels"], loss_only=True)

    prefix = 0 if model.config.prompt_cross_attention else expected["prompt_attention_mask"].sum()
    assert rows == [(expected["labels"][..., 0] != LABEL_PADDING).sum() + prefix]


def test_a_little_padding_costs_next_to_no_operators(golden):
    model, expected = golden
    texts, labels = texts_of(expected, [0, 0, 0]), expected["labels"][[0, 0, 0]]
    texts["prompt_attention_mask"] = torch.ones_like(texts["prompt_attention_mask"])
    labels = labels[:, (labels[0] != LABEL_PADDING).any(dim=-1)]
    labels[0, -(labels.shape[1] // 8) :] = LABEL_PADDING

    model(**texts, labels=labels).loss.backward()  # so that both passes add to a gradient
    plain, lean = (
        count_operators(lambda only=only: model(**texts, labels=labels, loss_only=only).loss.backward()).total()
        for only in (False, True)
    )
    assert lean <= plain + 12


def test_labels(golden):
    model, expected = golden
    for row in range(3):
        codes = expected[f"raw_codes_{row}"]
        labels = delay_codes(codes, model.config.decoder)
        assert torch.equal(labels, expected["labels"][row, : len(labels)])
        assert torch.equal(undelay_codes(labels.T, codes.shape[1]), codes)
    inputs, targets = inputs_and_targets(expected["labels"], model.config)
    assert torch.equal(inputs.transpose(1, 2), expected["decoder_input_ids"])
    assert (targets != LABEL_PADDING).sum(dim=(0, 1)).unique().tolist() == [48]


@pytest.mark.parametrize("name", ["v1", "rope_gqa"])
def test_tokens(name):
    expected = load_file(GOLDEN / name / "expected.safetensors")
    texts = json.loads((GOLDEN / name / "texts.json").read_text())
    description, prompt = ParlerTTS.from_pretrained(GOLDEN / name).assets.tokenizers.both()
    for tokenizer, key, prefix, side in [
        (description, "descriptions", "", "right"),
        (prompt, "prompts", "prompt_", "left"),
    ]:
        rows = [tokenizer.encode(text) for text in texts[key]]
        ids, mask = pad_token_rows(rows, tokenizer.pad_token_id, side, expected[f"{prefix}input_ids"].shape[1])
        assert torch.equal(ids, expected[f"{prefix}input_ids"])
        assert torch.equal(mask, expected[f"{prefix}attention_mask"])


@pytest.mark.parametrize("run", ["greedy", "greedy_eos"])
def test_greedy_generation(golden, run):
    model, expected = golden
    limit, least = (32, 32) if run == "greedy" else (64, model.config.decoder.num_codebooks + 1)
    speech = model.generate(
        **texts_of(expected), do_sample=False, max_length=limit, min_new_tokens=least, return_dict_in_generate=True
    )

    assert torch.equal(speech.delayed, expected[f"{run}.delayed"])
    assert torch.equal(speech.codes, expected[f"{run}.codes"])
    assert speech.audios_length == expected[f"{run}.audio_lengths"].tolist()
    if run == "greedy_eos":
        assert_within(speech.sequences, expected["greedy_eos.audio"], 1e-5)


@pytest.mark.parametrize(("name", "row", "length"), [("v1", 2, 48), ("rope_gqa", 0, 22)])
def test_generation_stops_when_every_codebook_has_ended(name, row, length, device):
    model, expected = (
        ParlerTTS.from_pretrained(GOLDEN / name).to(device),
        load_file(GOLDEN / name / "expected.safetensors"),
    )
    texts = {key: value.to(device) for key, value in texts_of(expected, slice(row, row + 1)).items()}
    least = model.config.decoder.num_codebooks + 1
    speech = model.generate(**texts, do_sample=False, max_length=64, min_new_tokens=least, return_dict_in_generate=True)
    assert torch.equal(speech.delayed[0].cpu(), expected["greedy_eos.delayed"][row, :, :length])


def test_generation_feeds_each_token_through_the_decoder_once(golden):
    model, expected = golden
    layer, fed, memories = model.decoder.stack.layers[0], [], []
    layer.fc1.register_forward_hook(lambda _, inputs, __: fed.append(len(inputs[0])))
    layer.encoder_attn.k_proj.register_forward_hook(lambda *_: memories.append(1))
    model.generate(**texts_of(expected), max_length=20, min_new_tokens=20)
    assert fed[1:] == [3] * 18
    assert memories == [1]


def test_sampling_follows_its_generator_and_settings():
    model = ParlerTTS.from_pretrained(GOLDEN / "rope_gqa")

    def speak(seed, **settings):
        generator = torch.Generator().manual_seed(seed)
        return model.speak(
            "Hello.", "A man.", generator=generator, max_new_tokens=11, min_new_tokens=11, **settings
        ).tolist()

    assert speak(0) == speak(0) != speak(1)
    assert speak(0, top_k=1) == speak(1, top_p=1e-6) == speak(2, temperature=1e-5) == speak(3, do_sample=False)
    with pytest.raises(InputError, match="max_length is 4"):
        model.speak("Hello.", "A man.", max_length=4)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("rope", [False, True])
def test_training_and_generation_agree_on_a_padded_prompt(side, rope):
    """The two hide padding in different ways. 40 positions also outgrow the stored table."""
    assets = ParlerTTS.from_pretrained(GOLDEN / "v1").assets
    assets.config.decoder = replace(assets.config.decoder, rope_embeddings=rope, max_position_embeddings=16)
    torch.manual_seed(0)
    model = ParlerTTS(assets).eval()
    texts = dict(
        zip(
            TEXT_INPUTS,
            [*pad_token_rows([[5, 1], [6, 7, 1]], 0, "right"), *pad_token_rows([[8, 1], [9] * 7], 0, side)],
            strict=True,
        )
    )
    speech = model.generate(**texts, do_sample=False, max_length=34, min_new_tokens=34, return_dict_in_generate=True)

    logits = model(**texts, labels=speech.delayed[..., 1:].transpose(1, 2)).logits
    logits[..., model.config.decoder.eos_token_id] = -torch.inf
    assert torch.equal(undelay_codes(logits.argmax(dim=-1), speech.codes.shape[-1]), speech.codes)


def test_float16_keeps_the_text_encoder_in_range_and_the_prompt_in_the_memory(device):
    model, expected = (
        ParlerTTS.from_pretrained(GOLDEN / "rope_gqa").to(device),
        load_file(GOLDEN / "rope_gqa/expected.safetensors"),
    )
    batch = {name: expected[name].to(device) for name in [*TEXT_INPUTS, "labels"]}
    with torch.no_grad():
        model.text_encoder.encoder.block[0].layer[1].DenseReluDense.wo.weight *= 1e6
    exact = model(**batch).logits
    with torch.autocast(device, torch.float16):
        assert_within(model(**batch).logits.float(), exact, 0.1)
        other_words = model(**batch | {"prompt_input_ids": batch["prompt_input_ids"].flip(0)}).logits
    assert (other_words - exact).abs().max() > 0.5


def test_layerdrop_drops_layers_only_in_training():
    model, expected = ParlerTTS.from_pretrained(GOLDEN / "v1"), load_file(GOLDEN / "v1/expected.safetensors")
    model.config.decoder.layerdrop = 1.0
    assert_within(model(**texts_of(expected), labels=expected["labels"]).loss, expected["loss"], 1e-5)
    model.train()(**texts_of(expected), labels=expected["labels"]).loss.backward()
    assert not model.decoder.stack.layers[0].fc1.weight.grad.any()
    assert model.decoder.stack.layer_norm.weight.grad.any()
