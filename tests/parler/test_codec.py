import json

import pytest
import torch
from safetensors.torch import load_file

from steadytrain.core.errors import InputError
from steadytrain.parler import ParlerTTS
from steadytrain.parler.modeling.codec import AudioCodec
from tests.support.speech import GOLDEN


@pytest.mark.parametrize("name", ["v1", "v1_old_spelling", "rope_gqa"])
def test_codes_and_audio_are_those_of_parler_tts(name):
    codec = ParlerTTS.from_pretrained(GOLDEN / name).codec
    expected = load_file(GOLDEN / name.removesuffix("_old_spelling") / "expected.safetensors")
    with torch.autocast("cpu", torch.bfloat16):  # which the codec must ignore
        [codes] = codec.encode([expected["codec.waveform"].flatten()])
        audio = codec.decode(codes)
    assert torch.equal(codes, expected["codec.codes"][0])
    torch.testing.assert_close(audio, expected["codec.decoded"].flatten(), atol=1e-5, rtol=0)


def test_a_clips_codes_do_not_depend_on_its_batch(device):
    codec = ParlerTTS.from_pretrained(GOLDEN / "v1").codec
    generator = torch.Generator().manual_seed(0)
    clips = [torch.randn(length, generator=generator).to(device) for length in (700, 16 * 512 - 100, 3 * 512)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        together, alone = codec.encode(clips), [codec.encode([clip])[0] for clip in clips]
    assert [codes.shape[1] for codes in together] == [2, 16, 3]
    assert all(map(torch.equal, together, alone))


def test_frames_with_special_tokens_are_left_out():
    codec = ParlerTTS.from_pretrained(GOLDEN / "rope_gqa").codec
    codes = torch.arange(12).view(4, 3)
    codes[2, 1] = codec.codebook_size
    assert torch.equal(codec.decode(codes), codec.decode(codes[:, [0, 2]]))
    assert codec.decode(codes[:, 1:2]).tolist() == [0]


def test_the_full_size_legacy_codec_loads():
    shapes = json.loads((GOLDEN / "legacy_dac_full_size_shapes.json").read_text())
    tensors = {name.removeprefix("audio_encoder."): torch.empty(shape, device="meta") for name, shape in shapes.items()}
    config = {"model_type": "dac", "latent_dim": 1024, "num_codebooks": 9, "codebook_size": 1024, "frame_rate": 86}

    loaded = AudioCodec(config, tensors).network.config
    assert (loaded.encoder_hidden_size, loaded.decoder_hidden_size, loaded.hop_length) == (64, 1536, 512)
    del tensors["model.decoder.model.6.weight_v"]
    with pytest.raises(InputError, match=r"missing: decoder\.conv2\.weight"):
        AudioCodec(config, tensors).network  # noqa: B018
