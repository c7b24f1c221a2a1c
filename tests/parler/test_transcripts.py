"""Transcripts as other tools leave them give the same clips as clean ones."""

import datasets
import numpy
import pytest
import soundfile

from steadytrain.core.errors import InputError
from steadytrain.parler.data.audio import read_channels
from steadytrain.parler.data.sources import SourceReader
from steadytrain.parler.data.stretches import Stretch
from steadytrain.parler.data.subtitles import read_subtitles
from steadytrain.parler.data.time_stamps import without_time_stamps
from steadytrain.parler.options.trainer import ParlerOptions
from steadytrain.parler.recordings.reading import find_recordings
from tests.support.speech import chirp, texts, wav_bytes

SRT = "1\n00:00:01,000 --> 00:00:02,000\nHello there,\n\n2\n00:00:02,000 --> 00:00:03,500\nat 10:30.\n"
WORDS = "Hello there, at 10:30."
SUBTITLES = {
    "plain.srt": SRT,
    "marked.srt": SRT.replace("Hello", '{\\an8}[Music]\n- ROBIN: <font color="red"><i>Hello</i></font>').replace(
        "\nat", "\n(door closes)\n>> ♪ at"
    ),
    "named.vtt": "WEBVTT - a title\nKind: captions\n\nSTYLE\n::cue { color: red }\n\nfirst\n00:01.000 --> 00:02.000 "
    "align:start\n<v Robin>Hello&nbsp;<c.loud>there,</c>\n\nNOTE a remark\nof two lines\n\nsecond cue\n"
    "00:02.000 --> 00:03.000\nat 10:30&#46;\n\nNOTE the end",
    "rolling.vtt": "WEBVTT\nKind: captions\nLanguage: en\n\n"
    "00:00:00.000 --> 00:00:01.990 align:start position:0%\n \nHello<00:00:00.500><c> there,</c><00:00:00.900>\n\n"
    "00:00:01.990 --> 00:00:02.000 align:start position:0%\nHello there,\n \n\n"
    "00:00:02.000 --> 00:00:03.000 align:start position:0%\nHello there,\nat<00:00:02.500><c> 10:30.</c>\n\n"
    "00:00:03.000 --> 00:00:03.010 align:start position:0%\nat 10:30.\n \n\n",
    "timed.srt": SRT.replace(" there", "<00:00:01.500> there"),
    "growing.srt": SRT.replace("\nat", "\nHello there, at"),
    "styled.ass": "[Events]\nComment: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,unsaid\n"
    "Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{\\i1}Hello there,\\Nat 10:30.\n",
}


@pytest.mark.parametrize("name", SUBTITLES)
def test_subtitles_give_each_spoken_word_once(name, tmp_path):
    (tmp_path / name).write_bytes(SUBTITLES[name].replace("\n", "\r\n").encode("utf-16"))
    assert " ".join(cue.text for cue in read_subtitles(tmp_path / name, None)) == WORDS


def test_a_line_that_is_said_twice_stays_twice(tmp_path):
    (tmp_path / "a.srt").write_text(SRT.replace("at 10:30.", "Hello there,"))
    assert [cue.text for cue in read_subtitles(tmp_path / "a.srt", None)] == ["Hello there,"] * 2


@pytest.mark.parametrize("content", [WORDS, SRT.replace("00:00:03,500", "3 s")])
def test_subtitles_without_times_are_refused(content, tmp_path):
    (tmp_path / "a.srt").write_text(content)
    with pytest.raises(InputError, match=r"a\.srt has subtitles without valid times"):
        read_subtitles(tmp_path / "a.srt", None)


@pytest.mark.parametrize(
    "stamped",
    [
        SRT,
        "WEBVTT\n\n00:01.000 --> 00:02.000 align:start\nHello there,\n\n00:02.000 --> 00:03.000\nat 10:30.",
        "[00:00.000 --> 00:02.000]  Hello there,\n[00:02.000 --> 00:03.500]  at 10:30.",
        "[0.00s -> 2.50s] Hello there, at 10:30.",
        "<|0.00|> Hello there,<|2.00|><|2.00|> at 10:30.<|3.50|>",
        "Hello there, [12:05] at 10:30.",
        "[00:12.34]Hello there,\n[00:14.00]at 10:30.",
        "(0:00) Hello there, (1:02) at 10:30.",
        "Hello there, 00:00:02 at 10:30. 01:00:05",
        "0:00\nHello there,\n0:02\nat 10:30.",
        "12:05\nHello there, at 10:30.",
        "00:01 - Hello there, at 10:30.",
        "00:01: Hello there, at 10:30.",
        "1:05 Hello there,\n1:07 at 10:30.",
        "0:00-0:02 Hello there,\n0:02-0:04 at 10:30.",
        "0:00:01.000,0:00:02.000\nHello there,\n\n0:00:02.000,0:00:03.000\nat 10:30.",
        "Speaker 1  0:03\nHello there,\n\nRobin Hood  0:05\nat 10:30.",
        "Speaker 1 (00:03): Hello there, at 10:30.",
        "1.250000\t2.000000\tHello there, at 10:30.",
        "0.5 2.0 Hello there,\n2.0 3.5 at 10:30.",
        "0 46797 Hello there, at 10:30.",
        "{00:12} Hello there, \u301000:14\u3011at 10:30.",
        "[SPEAKER_00 0:01] Hello there, [inaudible 00:12:03] at 10:30.",
        "[1m23s] Hello there, (84.5s) at 10:30.",
        "[0, 2.5] Hello there, (1:02:03) at 10:30.",
        "Hello there, #00:00:05-3# at 10:30. #00:00:09-1#",
        "1.20-3.40: Hello there, at 10:30.",
    ],
)
def test_time_stamps_are_taken_out(stamped):
    assert without_time_stamps(stamped) == WORDS


@pytest.mark.parametrize(
    "spoken",
    [
        "10:30 is too late,\nso come at 9:15.",
        "John 3:16",
        "9:00 am, breakfast.\n1:00 pm, lunch.",
        "He ran 1:43.50 in the 1990s (2.5 - 3.0 times).",
        "It left at 00:30 hours.",
        "0.5, 0.7 and 0.9",
        "0 1 2 3",
        "In her youth (1980s) she got up early (6:30), in her teens (20s) not.",
        "From 9:00-10:30, or at 08:30:00.",
    ],
)
def test_spoken_times_stay(spoken):
    assert without_time_stamps(spoken) == spoken


@pytest.mark.parametrize("text", ["0 1200000 sil\n1200000 1900000 h", "Hello 0:05 there 0:09 again"])
def test_times_that_cannot_be_taken_out_are_refused(text):
    with pytest.raises(ValueError, match=r"aligns single|looks like a time stamp"):
        without_time_stamps(text)


def write_files(folder, files):
    for name, content in ({"wavs/a.wav": None, "wavs/b.wav": None} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(wav_bytes(0, 0.1) if content is None else content.encode())
    return folder


def clips_in(folder):
    options = ParlerOptions(model_name_or_path="m", train_dataset_name=str(folder), output_dir=str(folder / "out"))
    (source,) = SourceReader("train", options).open_all()
    assert not any(source.left_out.values())
    return [source.clip(row) for row in range(source.length)]


@pytest.mark.parametrize(
    "files",
    [
        {"wavs/a.lab": WORDS, "wavs/b.LAB": "Two"},
        {"wavs/a.srt": SRT, "wavs/b.txt": "Two", "wavs/b.en.vtt": SRT, "wavs/b.de.vtt": SRT},
        {"wavs/a.en-US.vtt": SUBTITLES["rolling.vtt"], "wavs/a.en.srt": SRT, "wavs/b.txt": "Two"},
        {"wavs/a.English.srt": SRT, "wavs/a.eng.srt": SRT, "wavs/a.en.vtt": SRT, "wavs/b.txt": "Two"},
        {"metadata.txt": f"a|{WORDS}\nb|Two\n"},
        {"filelist.txt": f"wavs/a.wav|{WORDS}\nwavs/b.wav|Two\n"},
        {"asr_opt/voice.list": f"D:\\tool\\output\\a.wav|Robin|EN|{WORDS}\noutput/slicer_opt/b.wav|Robin|ZH|Two\n"},
        {"train.list": f"a.wav|R|EN|{WORDS}\nb.wav|R|EN|Two\n", "val.list": "c.wav|R|EN|3\n", "wavs/c.wav": None},
        {"metadata.csv": f"audio_file|text\nwavs/a.wav|{WORDS}\nwavs/b.wav|Two\n"},
        {"metadata_train.csv": f"audio_file|text|speaker_name\nwavs/a.wav|{WORDS}|R\nwavs/b.wav|Two|R\n"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_the_trainer_and_prepare_speech_read_each_layout(files, tmp_path):
    folder, expected = write_files(tmp_path, files), [("a.wav", WORDS), ("b.wav", "Two")]
    assert [(clip.name[-5:], clip.prompt) for clip in clips_in(folder)] == expected
    found, broken = find_recordings(str(folder), tmp_path / "out", None, None, reads_times=True)
    assert ([(each.path.name, each.text) for each in found], len(broken)) == (expected, 0)


def test_a_header_keeps_its_description_and_an_unknown_one_is_no_clip(tmp_path):
    rows = "|text|description\na.wav|One|Calm.\nb.wav|Two|Loud.\n"
    folder = write_files(tmp_path, {"metadata.csv": f"audio_file{rows}"})
    assert [clip.description for clip in clips_in(folder)] == ["Calm.", "Loud."]
    with pytest.raises(InputError, match=r"header take\|text.*'file_name'"):
        clips_in(write_files(tmp_path, {"metadata.csv": f"take{rows}"}))


def test_the_trainer_learns_the_words_without_the_stamps(prepare, tmp_path):
    folder = write_files(tmp_path / "clips", {"wavs/a.txt": "[00:01] one", "wavs/b.lab": "0 9 sil\n9 12 t"})
    with pytest.raises(InputError, match=r"b\.wav \(it aligns single sounds"):
        prepare(folder)
    assert texts(prepare(folder, skip_bad_samples=True)) == ["one"]


def test_rows_with_times_give_the_codes_of_clips_that_were_cut(prepare, tmp_path):
    cut, long = write_files(tmp_path / "cut", {"metadata.csv": "a|one\nb|two\n"}), tmp_path / "long"
    soundfile.write(cut / "wavs/b.wav", chirp(3, 0.2), 16_000)
    long.mkdir()
    parts = [soundfile.read(cut / f"wavs/{name}.wav", dtype="int16")[0] for name in "ab"]
    soundfile.write(long / "talk.wav", numpy.concatenate(parts), 16_000)
    (long / "metadata.csv").write_text("file_name,text,start,end\ntalk.wav,one,0,0.1\ntalk.wav,two,0.1,0.3\n")
    rows = {"audio": [str(long / "talk.wav")] * 2, "text": ["one", "two"], "start": [0, 0.1], "end": [0.1, 0.3]}
    datasets.Dataset.from_dict(rows).save_to_disk(tmp_path / "set")

    expected = texts(prepare(cut), "labels")
    assert [texts(prepare(data), "labels") for data in (long, tmp_path / "set")] == [expected] * 2
    assert texts(prepare(long, ignore_start_and_end=True), "target_length") == [13_230] * 2


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("start_time;end_time", "1:01,5;00:01:03"),
        ("segment_start;segment_end", "61.5;63"),
        ("start_ms;end_ms", "61500;63000"),
        ("offset;duration", "6.15E+01;1.5"),
    ],
)
def test_other_spellings_of_a_stretch(header, times, tmp_path):
    folder = write_files(tmp_path, {"metadata.csv": f"file_name;text;{header}\na.wav;one;{times}\nb.wav;two;;\n"})
    assert [clip.stretch for clip in clips_in(folder)] == [Stretch(61.5, 63), None]


def test_a_column_like_that_of_prepare_speech_does_not_hide_the_stretches_of_one_file(tmp_path):
    rows = "file_name,text,start,end,text_source\na.wav,one,0,1,me\na.wav,two,1,2,me\nb.wav,cut,7,9,me\n"
    stretches = [clip.stretch for clip in clips_in(write_files(tmp_path, {"metadata.csv": rows}))]
    assert stretches == [Stretch(0, 1, True), Stretch(1, 2, True), None]


@pytest.mark.parametrize("times", ["soon,2", "-1,2", "1,", ",2"])
def test_a_row_without_usable_times_is_refused(times, tmp_path):
    folder = write_files(tmp_path, {"metadata.csv": f"file_name,text,start,end\na.wav,one,0,1\na.wav,two,{times}\n"})
    with pytest.raises(InputError, match=r"a\.wav.*--ignore_start_and_end"):
        clips_in(folder)


def test_times_that_tell_where_a_clip_came_from_leave_it_whole():
    for times in [(0.01, 3.01), (100, 103), (100, 102.6), (100_000, 103_000)]:
        assert Stretch(*times).samples_in(48_000, 16_000) == range(48_000)
    assert Stretch(2, 3.2, shares_file=True).samples_in(48_000, 16_000) == range(32_000, 48_000)
    for stretch in (Stretch(100, 103, shares_file=True), Stretch(100, 120), Stretch(2, 1)):
        with pytest.raises(ValueError, match=r"no stretch of its 3\.0 seconds"):
            stretch.samples_in(48_000, 16_000)


@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.ogg"])
def test_a_stretch_is_exact_in_compressed_files(name, tmp_path):
    soundfile.write(tmp_path / name, chirp(0, 4), 16_000)
    whole, part = (read_channels(str(tmp_path / name), 9, stretch)[0] for stretch in (None, Stretch(2.5, 3)))
    numpy.testing.assert_allclose(part, whole[40_000:48_000], atol=1e-3)
