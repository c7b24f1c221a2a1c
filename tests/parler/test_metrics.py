import gzip
import sys
from pathlib import Path

import numpy
import pytest
import torch
from transformers import ClapConfig, ClapFeatureExtractor, ClapModel, ClapProcessor, RobertaTokenizer

from steadytrain.parler.data.audio import Recording
from steadytrain.parler.modeling.tensors import PretrainedFiles
from steadytrain.parler.training.metrics import SpeechMetrics, SpokenSample, summarize_speech_scores, word_error_rate
from tests.support.speech import chirp, read_recording

CPU = torch.device("cpu")


def test_word_error_rate_forgives_spelling_but_not_words():
    assert (
        word_error_rate([{"prompt": "Mr. Smith has twenty-one dogs.", "transcript": "mister smith has 21 dogs"}]) == 0
    )
    rows = [{"prompt": "Grüße an alle!", "transcript": "grüße an niemand"}, {"prompt": "Yes.", "transcript": ""}]
    assert word_error_rate(rows) == 50
    assert word_error_rate([{"prompt": "...", "transcript": "noise"}]) is None


def test_the_noise_level_splits_the_word_error_rate():
    rows = [
        {"prompt": "red dog", "transcript": "red dog", "si_sdr": 30.0, "clap": 0.5},
        {"prompt": "red dog", "transcript": "red cat", "si_sdr": 10.0},
    ]
    assert summarize_speech_scores(rows, clean_above=25) == {
        "wer": 25,
        "clean_wer": 0,
        "noisy_word_error": 50,
        "percent_clean_samples": 0.5,
    }


def test_clap_scores_beside_judges_that_cannot_load(tmp_path, capsys, monkeypatch, device):
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    torch.manual_seed(0)
    text = {
        "vocab_size": 16,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    audio = {"patch_embeds_hidden_size": 4, "hidden_size": 32, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    ClapModel(ClapConfig(text_config=text, audio_config=audio, projection_dim=8)).save_pretrained(tmp_path)
    tokens = {token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "<mask>", "a", "b"])}
    ClapProcessor(ClapFeatureExtractor(truncation="rand_trunc"), RobertaTokenizer(tokens, [])).save_pretrained(tmp_path)

    judges = SpeechMetrics(
        PretrainedFiles(str(tmp_path / "absent")), PretrainedFiles(str(tmp_path)), measure_noise=True
    )
    silence = Recording(numpy.zeros(1, numpy.float32), 44_100)
    samples = [SpokenSample("", "a", Recording(chirp(0, 1), 16_000)), SpokenSample("", "bab", silence)]
    rows = judges.score(samples, torch.device(device))

    assert summarize_speech_scores(rows, 25) == {"clap": pytest.approx((rows[0]["clap"] + rows[1]["clap"]) / 2)}
    assert -1 <= rows[0]["clap"] != rows[1]["clap"] <= 1
    warnings = capsys.readouterr().err
    assert "absent does not exist" in warnings
    assert "pip install torchaudio" in warnings


@pytest.mark.slow
def test_whisper_understands_recorded_speech_and_not_a_tone():
    sounds = Path("/usr/share/asterisk/sounds/en")
    transcripts = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
    if not (transcripts.exists() and (sounds / "agent-pass.wav").exists()):
        pytest.skip("needs Debian's asterisk-core-sounds-en and asterisk-core-sounds-en-wav")
    texts = dict(
        line.split(": ", 1) for line in gzip.decompress(transcripts.read_bytes()).decode().splitlines() if ": " in line
    )
    speech = [
        SpokenSample(texts[name], "", read_recording(str(sounds / f"{name}.wav"), 60))
        for name in ("agent-pass", "conf-onlyperson")
    ]
    pause = numpy.zeros(29 * 8000, numpy.float32)  # the second sentence falls outside Whisper's first window
    both = Recording(numpy.concatenate([speech[0].recording.samples, pause, speech[1].recording.samples]), 8000)
    long = SpokenSample(f"{speech[0].prompt} {speech[1].prompt}", "", both)
    tone = SpokenSample(speech[0].prompt, "", Recording(chirp(0, 2), 16_000))

    rows = SpeechMetrics(PretrainedFiles("openai/whisper-tiny"), None, measure_noise=False).score(
        [*speech, long, tone], CPU
    )
    assert word_error_rate(rows[:2]) < 20
    assert "only person" in rows[2]["transcript"]
    assert word_error_rate(rows[3:]) > 80
