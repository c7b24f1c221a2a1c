"""`steadytrain prepare-speech`. The quick tests use the real detector, and a stand-in for Whisper."""

import itertools
import json
import tracemalloc

import numpy
import pyloudnorm
import pytest
import soundfile
import soxr

from steadytrain.__main__ import main
from steadytrain.parler.data.audio import Recording
from steadytrain.parler.data.subtitles import Cue
from steadytrain.parler.recordings import preparing
from steadytrain.parler.recordings.aligning import fill_from_cues, share_transcript
from steadytrain.parler.recordings.cutting import DETECTOR_FRAME_SECONDS, SpeechDetector, plan_cuts
from steadytrain.parler.recordings.measuring import describe_voice, median_pitch
from steadytrain.parler.recordings.reading import LongRecording
from tests.support.recordings import RATE, SOUNDS, join_prompts, needs_prompts, score_clips, table_rows
from tests.support.speech import GOLDEN, chirp, column_of, texts, train_parler


class StandIn:
    """Names each clip by its length, and is interrupted when `clips_left` runs out."""

    languages = ("en",)
    clips_left = 1000

    def language_of(self, recording):
        return "en"

    def transcribe(self, recording, language):
        if not self.clips_left:
            raise KeyboardInterrupt
        self.clips_left -= 1
        return f"Heard {len(recording.samples)} samples."


@pytest.fixture
def whisper(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(preparing, "Transcriber", lambda files, device: stand_in)
    return stand_in


def prepare_speech(*words):
    main(["prepare-speech", *map(str, words)])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def refusal(capsys, *words):
    with pytest.raises(SystemExit, match="2"):
        prepare_speech(*words)
    return capsys.readouterr().err


@needs_prompts
def test_a_recording_is_cut_at_its_pauses_into_clips_that_the_trainer_reads(whisper, prepare, tmp_path):
    truth = join_prompts(tmp_path / "talk.wav", 12)
    faint = soxr.resample(soundfile.read(tmp_path / "talk.wav")[0], RATE, 22_050) / 30
    soundfile.write(tmp_path / "talk.flac", numpy.stack([faint, -faint], 1), 22_050, "PCM_24")
    original = (tmp_path / "talk.flac").read_bytes()

    prepare_speech(tmp_path / "talk.flac", tmp_path / "clips", "--speaker=Robin")

    rows = table_rows(tmp_path / "clips")
    scores = score_clips(rows, truth)
    assert scores["boundaries found"] == scores["boundaries"] >= 3
    assert scores["share of the prompts' time kept"] > 0.99
    for row in rows:
        samples, rate = soundfile.read(tmp_path / "clips" / row["file_name"])
        assert pyloudnorm.Meter(rate).integrated_loudness(samples) == pytest.approx(-23, abs=0.1)
        assert numpy.corrcoef(samples, faint[round(row["start"] * rate) :][: len(samples)])[0, 1] > 0.99
        assert row["text_source"] == "model: openai/whisper-small"
        assert row["description"].startswith("Robin speaks ")
    assert (tmp_path / "talk.flac").read_bytes() == original
    assert texts(prepare(tmp_path / "clips", max_train_samples=1)) == [rows[0]["text"]]


@needs_prompts
def test_a_killed_run_continues_and_later_runs_keep_corrections(whisper, tmp_path, capsys):
    (source := tmp_path / "in").mkdir()
    join_prompts(source / "talk.wav", 8)
    prepare_speech(source, tmp_path / "unbroken")
    count, output = 1000 - whisper.clips_left, source / "clips"

    whisper.clips_left = 2
    with pytest.raises(SystemExit, match="130"):
        prepare_speech(source, output)
    with (output / ".journal.jsonl").open("a") as journal:
        journal.write('["torn", {"hea')
    whisper.clips_left = count - 2
    prepare_speech(source, output)
    assert contents(output) == contents(tmp_path / "unbroken")

    table = output / "metadata.jsonl"
    table.unlink()
    prepare_speech(source, output)  # with nothing left to transcribe
    corrected = table.read_text().replace("Heard", "Corrected", 1)
    table.write_bytes(corrected.replace("\n", "\r\n").encode("utf-8-sig"))
    (source / "talk.wav").rename(source / "renamed.wav")
    (source / "more.wav").write_bytes((SOUNDS / "agent-pass.wav").read_bytes())
    for text in ("=My own\nwords.", "Other words."):  # a changed transcript replaces its clip
        (source / "more.txt").write_text(text)
        prepare_speech(source, output)
        *earlier, added = table.read_text().splitlines(keepends=True)
        assert "".join(earlier) == corrected
        assert (json.loads(added)["text"], json.loads(added)["text_source"]) == (text.replace("\n", " "), "given")
    assert len(list(output.glob("clips/*"))) == count + 1
    assert "with --speaker 'The speaker'" in refusal(capsys, source, output, "--speaker=Robin")


@needs_prompts
def test_flags_may_change_until_a_recording_has_rows(whisper, tmp_path, capsys):
    places = SOUNDS / "agent-pass.wav", tmp_path
    assert "under --min_duration_in_seconds (1)" in refusal(capsys, *places, "--min_duration_in_seconds=9")
    prepare_speech(*places, "--max_duration_in_seconds=2", "--min_duration_in_seconds=0")
    lengths = [soundfile.info(tmp_path / row["file_name"]).duration for row in table_rows(tmp_path)]
    assert max(lengths) <= 2 < sum(lengths)


@pytest.fixture
def talk(whisper, tmp_path, monkeypatch):
    """A folder with a recording of three tones, each 1.5 s long, which a stand-in for the detector takes for speech."""

    def chances(self, recording):
        return numpy.array([float(abs(frame).max() > 0.1) for frame in SpeechDetector._frames(recording)])

    monkeypatch.setattr(SpeechDetector, "chances", chances)
    (tmp_path / "in").mkdir()
    tones = [numpy.pad(chirp(index, 1.5), (16_000, 8000)) for index in range(3)]  # at 1, 4 and 7 s
    soundfile.write(tmp_path / "in/talk.wav", numpy.concatenate(tones), 16_000)
    return tmp_path / "in", tmp_path / "out"


def change_recording(path):
    soundfile.write(path, soundfile.read(path)[0] * 0.9, 16_000)


@pytest.mark.parametrize("edit", ["text", "row", "clip", "unknown"])
def test_an_edit_outlives_a_change_of_its_recording(edit, talk, capsys):
    source, output = talk
    prepare_speech(*talk)
    table, journal = output / "metadata.jsonl", output / ".journal.jsonl"
    if edit == "clip":
        change_recording(output / table_rows(output)[0]["file_name"])
    elif edit == "unknown":  # as in a folder that an earlier release filled
        journal.write_text(journal.read_text().replace('"digest"', '"other"'))
    else:
        text = table.read_text()
        table.write_text(text.replace("Heard", "Right", 1) if edit == "text" else text.partition("\n")[2])
    edited = contents(output)
    change_recording(source / "talk.wav")

    assert "--keep_earlier_clips" in refusal(capsys, *talk)
    prepare_speech(*talk, "--keep_earlier_clips")
    assert contents(output) == edited
    table.write_text("")
    prepare_speech(*talk)
    assert len(table_rows(output)) == len(list(output.glob("clips/*"))) == 3


def test_an_edit_outlives_a_kill_just_after_the_table_was_written(talk):
    prepare_speech(*talk)
    table, journal = talk[1] / "metadata.jsonl", talk[1] / ".journal.jsonl"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-1]))
    table.write_text(edited := table.read_text().replace("Heard", "Right"))
    prepare_speech(*talk)
    assert table.read_text() == edited


def test_losing_most_of_the_speech_needs_a_flag(talk, capsys):
    soundfile.write(talk[0] / "long.wav", chirp(0, 3), 16_000)
    limits = "--min_duration_in_seconds=2", "--max_duration_in_seconds=4"
    assert "Most of the speech" in refusal(capsys, *talk, *limits)
    prepare_speech(*talk, *limits, "--skip_bad_samples")
    assert [row["recording"] for row in table_rows(talk[1])] == ["long.wav"]


def test_the_sound_and_the_words_are_accounted_for(talk, whisper, capsys):
    heard = iter(["One two.", "Three four.", "Five six."])
    whisper.transcribe = lambda recording, language: next(heard)
    (talk[0] / "talk.txt").write_text("One two. Not read aloud! Three four. Five six. The end.")
    soundfile.write(talk[0] / "cough.wav", chirp(0, 0.4), 16_000)

    prepare_speech(*talk, "--max_duration_in_seconds=4")

    printed, kept = capsys.readouterr(), sum(row["end"] - row["start"] for row in table_rows(talk[1]))
    assert f"Read 9.4 seconds, kept {kept:.1f} and dropped {9.4 - kept:.1f}:" in printed.out
    assert f"{9 - kept:.2f} in pauses, and sound that is not speech\n  0.40 in clips under --min_dur" in printed.out
    assert "5 of the 11 words of your transcripts are in no clip" in printed.err
    assert '"Not read aloud!", "The end."' in printed.err


def test_a_later_recording_is_weighed_with_the_earlier_ones(talk):
    prepare_speech(*talk)
    soundfile.write(talk[0] / "cough.wav", chirp(0, 0.4), 16_000)
    prepare_speech(*talk)
    assert len(table_rows(talk[1])) == 3


SUBTITLES = "WEBVTT\n\n" + "".join(f"00:0{3 * n + 1}.000 --> 00:0{3 * n + 2}.700\nTone {n}.\n\n" for n in range(3))


@pytest.mark.parametrize("name", ["", "talk.wav"], ids=["folder", "file"])
def test_subtitles_are_the_transcript_though_whisper_hears_otherwise(name, talk, capsys):
    (source, output), short = talk, "--max_duration_in_seconds=4"
    (source / "talk.de.vtt").write_text(SUBTITLES.replace("Tone", "Ton"))
    assert "--language de" in refusal(capsys, source / name, output, short)
    prepare_speech(source / name, output, short, "--language=en")
    assert {row["text_source"] for row in table_rows(output)} == {"model: openai/whisper-small"}

    (source / "talk.en.vtt").write_text(SUBTITLES)
    assert "several languages" in refusal(capsys, source / name, output)
    prepare_speech(source / name, output, short, "--language=en")
    assert [(row["text"], row["text_source"]) for row in table_rows(output)] == [
        (f"Tone {n}.", "given") for n in range(3)
    ]


def test_cues_count_only_where_they_fit_one_clip_and_are_in_step():
    cues, spans = [Cue(0, 2, "One."), Cue(2, 7, "Two, three."), Cue(8, 9, "Four")], [(0, 2), (3, 4), (5, 7), (8, 12)]
    assert fill_from_cues([None] * 4, spans, cues) == ["One.", None, None, None]
    cues, spans = [Cue(0, 2, "Two."), Cue(3, 5, "Three.")], [(0, 2), (3, 5)]
    assert fill_from_cues(["One.", None], spans, cues) == ["One.", None]


def test_each_row_is_its_own_stretch_without_its_time_stamps(talk, whisper, prepare):
    source, output = talk
    (source / "metadata.csv").write_text("audio_file|text|start|end\ntalk.wav|[00:07] Last|6.5|9\ntalk.wav|First|0|3\n")
    whisper.clips_left = 0
    prepare_speech(*talk)
    rows = table_rows(output)
    assert [(row["text"], round(row["start"])) for row in rows] == [("Last", 7), ("First", 1)]
    clip, whole = (soundfile.read(path)[0] for path in (output / rows[0]["file_name"], source / "talk.wav"))
    assert numpy.corrcoef(clip, whole[round(rows[0]["start"] * 16_000) :][: len(clip)])[0, 1] > 0.99
    assert texts(prepare(output, max_train_samples=1), "target_length") == [round(len(clip) * 44.1 / 16)]


def test_bad_input_is_named(whisper, tmp_path, capsys):
    (source := tmp_path / "in").mkdir()
    (source / "talk.m4a").write_bytes(b"sound")
    assert "ffmpeg" in refusal(capsys, source / "talk.m4a", tmp_path / "out")
    (source / "broken.wav").write_bytes(b"RIFF")
    soundfile.write(source / "empty.wav", numpy.zeros(0), 8000)
    soundfile.write(source / "silence.wav", numpy.zeros(8000), 8000)
    before = contents(source)

    message = refusal(capsys, source, tmp_path / "out")
    assert all(part in message for part in ("talk.m4a", "unreadable (1)", "broken.wav", "--skip_bad_samples"))
    assert "without speech (2)" in refusal(capsys, source, tmp_path / "out", "--skip_bad_samples")
    assert "OUT is empty" in refusal(capsys, source, "")
    assert "a folder of their own" in refusal(capsys, source, source)
    assert "did not write" in refusal(capsys, GOLDEN / "v1/config.json", source)
    assert "does not exist" in refusal(capsys, tmp_path / "absent", tmp_path / "out")
    assert "twice --min" in refusal(capsys, source, tmp_path / "out", "--min_duration_in_seconds=15")
    assert "Did you mean en?" in refusal(capsys, source, tmp_path / "other", "--language=english", "--skip_bad_samples")
    assert contents(source) == before


def test_memory_does_not_grow_with_the_recording(tmp_path):
    def peak_bytes(minutes):
        soundfile.write(tmp_path / "a.wav", numpy.arange(minutes * 60 * 8000).astype(numpy.int16), 8000)
        tracemalloc.start()
        recording = LongRecording(tmp_path / "a.wav")
        assert sum(map(len, SpeechDetector._frames(recording))) == pytest.approx(minutes * 60 * 16_000, abs=512)
        first, last = recording.excerpts([(1, 18), (recording.seconds - 1, recording.seconds)])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        for clip, start, length in [(first, 8000, 17 * 8000), (last, recording.length - 8000, 8000)]:
            assert numpy.array_equal(clip.samples * 2**15, numpy.arange(start, start + length).astype(numpy.int16))
        return peak

    assert peak_bytes(10) < 1.2 * peak_bytes(1)


@pytest.mark.parametrize(
    ("speech", "clips"),
    [
        ([(1, 3), (3.2, 5), (5.6, 8)], [(0.85, 5.15), (5.45, 8.15)]),  # at the end of a sentence
        ([(0, 0.4), (1, 4), (7, 7.2)], [(0, 4.15), (6.85, 7.35)]),  # a word joins its neighbour, if that is near
        ([(1, 4), (4.1, 8), (8.2, 13)], [(0.85, 8.1), (8.1, 13.15)]),  # too long, so at its longest pause
        ([(5, 20)], [(4.85, 12.8), (12.8, 20)]),  # without any pause
    ],
)
def test_where_the_cuts_fall(speech, clips):
    chances = numpy.ones(625)
    chances[round(12.8 / DETECTOR_FRAME_SECONDS)] = 0.6
    numpy.testing.assert_allclose(plan_cuts(speech, chances, 20, shortest=1, longest=10), clips)


def test_no_speech_is_lost_and_no_clip_is_too_long():
    rng = numpy.random.default_rng(0)
    for longest in (1, 3, 20):
        speech = (0.1 + rng.exponential([0.4, 3], (300, 2))).cumsum().reshape(-1, 2)
        clips = numpy.array(plan_cuts(speech.tolist(), rng.random(10**5), speech.max(), 0.5, longest))
        assert 0 < numpy.diff(clips).min() <= numpy.diff(clips).max() <= longest
        assert all(one[1] <= other[0] + 1e-9 for one, other in itertools.pairwise(clips))
        covered = numpy.minimum(clips[:, 1], speech[:, 1:]) - numpy.maximum(clips[:, 0], speech[:, :1])
        assert covered.clip(0).sum() == pytest.approx(numpy.diff(speech).sum())


def test_a_long_transcript_is_shared_out_only_where_it_fits():
    written = 'Chapter One\n\n"Call Mr. Featherstonehaugh-Smith now," she said. He would\nnot. It rained all day. Fine!'
    heard = ["Call Mr Fetherstonhaw Smith now, she sad", "He would not.", "", "It was a different day", "fine"]
    shares = ['"Call Mr. Featherstonehaugh-Smith now," she said.', "He would not.", None, None, "Fine!"]
    assert share_transcript(written, heard) == shares
    assert share_transcript("one two three four", ["one too", "tree four"]) == [None, None]
    assert (
        share_transcript("\u4f60\u597d\u3002\u4e16\u754c", ["\u4f60\u597d", "\u4e16\u754c"])[0] == "\u4f60\u597d\u3002"
    )


@pytest.mark.parametrize("hertz", [85, 210, 390])
def test_pitch_is_that_of_the_fundamental_even_if_it_is_missing(hertz):
    time = numpy.arange(8000) / 8000
    voice = sum(numpy.sin(2 * numpy.pi * hertz * overtone * time) / overtone for overtone in range(2, 8))
    assert median_pitch(Recording(voice.astype(numpy.float32), 8000)) == pytest.approx(hertz, rel=0.02)


def test_descriptions():
    assert median_pitch(Recording(numpy.random.default_rng(0).normal(size=8000).astype(numpy.float32), 16_000)) is None
    assert describe_voice("Robin", 0.7, 1.2) == "Robin speaks slowly, with a high pitch."
    assert describe_voice("Robin", 1.3, 0.8) == "Robin speaks quickly, with a low pitch."
    assert describe_voice("Robin", 1.1, 0.95) == "Robin speaks at a moderate pace, with a moderate pitch."


@pytest.mark.slow
@needs_prompts
def test_three_commands_lead_from_a_recording_to_speech(tmp_path):
    truth = join_prompts(tmp_path / "talk.wav", 45)
    whisper = "--asr_model_name_or_path=openai/whisper-tiny"
    prepare_speech(tmp_path / "talk.wav", tmp_path / "clips", whisper)
    scores = score_clips(table_rows(tmp_path / "clips"), truth)
    assert scores["boundaries found"] == scores["boundaries"]
    assert 0 < scores["WER"] < 20

    places = {"model_name_or_path": GOLDEN / "v1", "train_dataset_name": tmp_path / "clips", "cache_dir": tmp_path}
    short = {"max_duration_in_seconds": 2.5, "skip_bad_samples": True}  # the tiny model has few positions
    assert column_of(train_parler(**places, **short, output_dir=tmp_path / "voice", max_steps=1))
    main(["speak", str(tmp_path / "voice"), "Hello.", "--max_length=30", f"--output={tmp_path / 'hello.wav'}"])
    assert soundfile.info(tmp_path / "hello.wav").frames > 0

    (tmp_path / "talk.txt").write_text("\n".join(prompt.text for prompt in truth))
    prepare_speech(tmp_path / "talk.wav", tmp_path / "clips", whisper)
    rows = table_rows(tmp_path / "clips")
    assert score_clips(rows, truth)["WER"] < scores["WER"]
    assert (rows[1]["text"], rows[1]["text_source"]) == (truth[1].text, "given")
