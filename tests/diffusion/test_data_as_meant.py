"""A run learns from all that was meant for it, as it was meant, or stops. Other tools' folders are no exception."""

import json
import shutil

import numpy as np
import pyarrow.parquet
import pytest
from diffusers.utils import load_image
from PIL import Image

from steadytrain.commands.sample import SampleOptions
from steadytrain.core.errors import InputError
from steadytrain.core.options.parser import parse_options
from steadytrain.core.randomness import Draw
from steadytrain.diffusion.data import check
from tests.support.image_data import epoch, opened, write_folder
from tests.support.training import script_module

MASK = Image.fromarray(np.tri(16, 24, dtype=bool))
PAIR_TABLE = "file_name,conditioning_image,text\na.png,hint.png,x"


@pytest.fixture
def data(tmp_path):
    return lambda files, trainer="lora", **flags: (
        opened(write_folder(tmp_path, files), trainer=trainer, **flags).training
    )


def captions(samples):
    return dict(epoch(samples).keys())


def drawn_captions(samples):
    return set(samples.captions_of([Draw(0, seed) for seed in range(40)]))


@pytest.mark.parametrize(
    ("files", "trainer", "cause"),
    [
        ({"a.png": "x", "b.png": None}, "lora", r"without a text file.*: b\.png"),
        ({"a.png": None, "new/a.png": "x", "metadata.csv": "file_name,text\na.png,x"}, "lora", r"a row.*: new/a\.png"),
        ({"train/a.png": "x", "bus/a.png": "x"}, "lora", r"train split.*: bus/a\.png"),
        ({"train/a.png": None, "b.png": None}, "sd3", r"train split.*: b\.png"),
        ({"cat/a.png": "x", "test/a.png": "x"}, "lora", r"like a held-out split.*: test/a\.png"),
        ({"pets/cat/a.png": None, "pets/Dev/1/a.png": None}, "sd3", r"like a held-out split.*: pets/Dev/1/a\.png"),
        (
            {"cat/a.png": None, "val/a.png": None, "metadata.csv": "file_name,text\ncat/a.png,x\nval/a.png,y"},
            "lora",
            r"like a held-out split.*: val/a\.png",
        ),
        ({"a.png": None, "a.DNG": "", "b.DNG": ""}, "sd3", r"format that is not read.*\(1\): b\.DNG"),
    ],
)
def test_images_are_left_out_only_by_leave(data, files, trainer, cause):
    with pytest.raises(InputError, match=f"{cause}\n.*--skip_bad_samples"):
        data(files, trainer)
    assert len(data(files, trainer, skip_bad_samples=True)) == len(data(files, trainer, data_rules=1)) == 1


def test_a_held_out_folder_that_cannot_be_a_class_needs_no_flag(data, tmp_path):
    assert len(data({"a/a.png": "x", "a/test/a.png": "x", "val/a.png": "x"}, eval_data_dir=tmp_path / "val")) == 1
    assert len(data({"metadata.csv": "file_name,text\na/a.png,x"})) == 1


def test_nobody_calls_a_class_validation(data):
    assert len(data({"photos/a.png": "x", "validation/a.png": "x"})) == 1


def test_an_archive_whose_table_omits_an_image_stops_too(tmp_path):
    files = dict.fromkeys(["a.png", "b.png", "hint.png", "cover.png"]) | {"metadata.csv": PAIR_TABLE}
    shutil.make_archive(tmp_path / "set/all", "zip", write_folder(tmp_path / "files", files))
    with pytest.raises(InputError, match=r"without a row .*\(1\): b\.png\n.*--skip_bad_samples"):
        opened(None, dataset_name=tmp_path / "set", cache_dir=tmp_path / "cache")


def test_side_images_are_left_out_of_an_archive(tmp_path, capsys):
    files = dict.fromkeys(["a.png", "face_mask.png", "a-masklabel.png", "_controls/a.png", "masks/a.png"])
    shutil.make_archive(tmp_path / "set/all", "zip", write_folder(tmp_path / "files", files))
    flags = {"trainer": "sd3", "dataset_name": tmp_path / "set", "cache_dir": tmp_path / "_controls/cache"}
    assert len(opened(None, **flags).training) == 2
    assert "left out, masks and hints (1): masks/a.png" in capsys.readouterr().out
    assert len(opened(None, **flags, data_rules=1).training) == 5


@pytest.mark.parametrize(
    ("rows", "kept"),
    [
        ({"a.png": "a", "a_mask.png": "", "b.png": "b", "b_mask.png": "c", "b-condlabel.png": "b"}, ["a", "b", "c"]),
        ({None: "a", "a-masklabel.png": "b"}, ["a"]),
        ({"a-masklabel.png": "a"}, ["a"]),
    ],
)
def test_side_images_are_left_out_of_a_parquet_file(tmp_path, rows, kept):
    content = (write_folder(tmp_path, {"a.png": None}) / "a.png").read_bytes()
    table = [{"image": {"bytes": content, "path": name}, "text": text} for name, text in rows.items()]
    (tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), tmp_path / "set/train.parquet")
    samples = opened(None, dataset_name=tmp_path / "set", cache_dir=tmp_path / "cache").training
    assert list(captions(samples).values()) == kept


def test_the_hint_for_samples_may_lie_among_the_data(data, tmp_path):
    files = dict.fromkeys(["a.png", "house.png", "hint.png"]) | {"metadata.csv": PAIR_TABLE}
    hints = [tmp_path / "house.png", tmp_path / "a.png"]
    assert len(data(files, "controlnet", validation_image=hints, validation_prompt="x")) == 1


def test_splits_masks_illustrations_and_the_runs_own_folders_need_no_flag(data, tmp_path):
    others = ["test/b.png", "train/a-masklabel.png", "masks/a.png", "train/a_depth.png", "cover.jpg", "out/c.png"]
    files = {"train/a.png": "x", "held/d.png": "y", **dict.fromkeys(others), "logo.svg": ""}
    samples = data(files, output_dir=tmp_path / "out", eval_data_dir=tmp_path / "held")
    assert captions(samples) == {"train/a.png": "x"}


@pytest.mark.parametrize(("name", "is_large"), [("renamed.png", False), ("a.png", True)])
def test_copies_of_training_images_are_not_held_out(tmp_path, monkeypatch, name, is_large):
    monkeypatch.setattr(check, "MAX_IMAGES_CHECKED_AT_START", 1 if is_large else 10)
    photos = write_folder(tmp_path / "photos", {"a.png": MASK, "b.png": MASK.rotate(90), "a.txt": "x", "b.txt": "y"})

    def held_out_count(folder, image):
        held = write_folder(tmp_path / folder, {name: image, name.replace("png", "txt"): "x"})
        return opened(photos, eval_data_dir=held).evaluation.held_out_count()

    assert (held_out_count("copies", MASK), held_out_count("others", MASK.rotate(180))) == (0, 1)


@pytest.mark.parametrize(
    "side",
    [
        {"_controls/a.depth.jpg": None, "_controls/z.line.jpg": "captioned by mistake"},
        {"a-condlabel.png": "captioned by mistake"},
        {"Masks/a.png": None, "Masks/gone.png": None},
        {"dog_mask/a.jpg.png": None},
        {"a_mask.png": None},
        {"mask_a.png": None},
        {"model/sample/1.png": None, "model/last.safetensors": ""},
        {"last.preview.png": None, "last.safetensors": ""},
        {"last_e000001_00_20240101123456_42.png": None},
        {"old/1718000000000__000000250_0.jpg": None},
        {"2024-05-01_10-00-00-training-sample-0-0-0.jpg": None},
        {"wandb/run-1/files/media/images/validation_0_ab.png": None},
        {"dogs/class-00003.png": None},
    ],
)
def test_other_trainers_side_images_are_left_out_and_named(data, side, capsys):
    assert captions(data({"a.jpg": None} | side, "sd3")) == {"a.jpg": "sks dog"}
    assert any("left out" in line and next(iter(side)) in line for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": None, "masks/venice.png": None, "samples/b.png": None, "cover.png": None, "face_mask.png": None},
        {"hats/1.png": "a hat", "masks/1.png": "a mask"},
        {"cats/1.png": None, "dogs/1.png": None},
        {"_controls/a.png": None},
    ],
)
def test_photos_with_such_names_still_train(data, files):
    assert captions(data(files, "sd3")).keys() == files.keys()


def test_a_folder_of_masks_under_any_name_does_not_train(data):
    files = {"a.png": None, "cutouts/a.png": MASK}
    with pytest.raises(InputError, match=r"cutouts/a\.png: it looks like the mask"):
        data(files, "sd3")
    assert list(captions(data(files, "sd3", skip_bad_samples=True))) == ["a.png"]


def test_dreambooth_reads_text_files_and_names_its_subject_once(data):
    files = {"a.png": "on a beach", "b.png": "an SKS dog, wet", "c.png": None, "d.png": "[trigger] asleep"}
    files |= {"e.png": "tasks dogs do", "f.png": ""}
    assert list(captions(data(files, "sd3")).values()) == [
        *("sks dog, on a beach", "an SKS dog, wet", "sks dog", "sks dog asleep", "sks dog, tasks dogs do", "sks dog")
    ]
    assert set(captions(data(files, "sd3", caption_files=False)).values()) == {"sks dog"}


@pytest.mark.parametrize(
    "texts",
    [
        {"metadata.csv": "file_name,text\na.png,wet\nb.png,"},
        {"metadata.jsonl": '{"file_name": "a.png", "prompt": "wet"}\n{"file_name": "b.png"}'},
        {"train.tsv": "image\tCaption\na.png\twet\nb.png\t"},
        {"a.json": '{"caption": "wet"}'},
    ],
)
def test_dreambooth_reads_tables_and_json_files_as_it_reads_text_files(data, texts):
    files = {"a.png": None, "b.png": None} | texts
    assert captions(data(files, "sd3")) == {"a.png": "sks dog, wet", "b.png": "sks dog"}
    assert set(captions(data(files, "sd3", caption_files=False)).values()) == {"sks dog"}


@pytest.mark.parametrize(
    "texts",
    [
        {"metadata.csv": "file_name,blip\na.png,a wet dog"},
        {"Captions.xlsx": ""},
        {"meta_lat.json": '{"a": {"caption": "wet"}}'},
        {"texts/a.txt": "wet"},
    ],
)
def test_dreambooth_stops_at_captions_that_it_cannot_pair(data, texts):
    with pytest.raises(InputError, match=f"(?s)(?=.*{next(iter(texts))}).*--caption_files false"):
        data({"a.png": None} | texts, "sd3")


def test_dreambooth_passes_over_files_that_hold_no_captions(data):
    files = {"a.png": None, "my own dog.png": None, "metadata.csv": "file_name,year\nmy own dog.png,2024"}
    files |= {"metadata.json": "{}", "eval.csv": "step,loss", "prompts.txt": "a dog", "a.json": '{"title": "a.png"}'}
    assert list(captions(data(files, "sd3")).values()) == ["sks dog"] * 2


def test_the_instance_prompt_is_used_as_it_is_written(data):
    assert captions(data({"a.png": None}, "sd3", instance_prompt="a <s> dog")) == {"a.png": "a <s> dog"}


def test_the_subject_stays_in_front_of_shuffled_tags(data):
    assert drawn_captions(data({"a.png": "a, b"}, "sd3", shuffle_caption=True)) == {"sks dog, a, b", "sks dog, b, a"}


@pytest.mark.parametrize("trainer", ["lora", "sd3"])
def test_json_files_beside_the_images_are_captions(data, trainer):
    files = {"0.png": None, "0.json": json.dumps({"url": "x", "caption": "a dog", "exif": {"Make": 1}})}
    assert captions(data(files, trainer, caption_column="caption")) == {"0.png": "a dog"}
    with pytest.raises(InputError, match=r"no image in .*\n.*no key 'prompt'.*0\.json"):
        data(files, trainer, caption_column="prompt")


@pytest.mark.parametrize("trainer", ["lora", "controlnet"])
def test_the_table_of_controlnets_tutorial_is_read(data, tmp_path, trainer):
    row = {"source": "source/0.png", "target": "target/0.png", "prompt": "a circle"}
    files = {"target/0.png": None, "prompt.json": f"{json.dumps(row)}\n" * 2, "source/0.png": MASK}
    samples = data(files, trainer)
    assert epoch(samples) == {("target/0.png", "a circle"): 2}
    if trainer == "controlnet":
        assert samples.images.columns(0)["conditioning_image"].name == "source/0.png"


def test_a_data_set_that_is_a_script_says_what_to_do_and_that_works(tmp_path):
    row = {"text": "a circle", "image": "images/0.png", "conditioning_image": "conditioning_images/0.png"}
    root = write_folder(tmp_path / "fill50k", {"fill50k.py": "", "train.jsonl": json.dumps(row), "images.zip": ""})
    flags = {"dataset_name": root, "cache_dir": tmp_path / "cache"}
    with pytest.raises(InputError, match=r"Python script.*unpack the archives") as refusal:
        opened(None, trainer="controlnet", **flags)
    assert "login" not in str(refusal.value)
    write_folder(root, {"images/0.png": None, "conditioning_images/0.png": MASK})
    for trainer in ("controlnet", "lora"):
        assert captions(opened(None, trainer=trainer, **flags).training) == {"images/0.png": "a circle"}


def test_the_trigger_placeholder_is_filled_in_or_stops(data):
    files = {"a.png": "a photo of [Trigger], smiling", "b.png": "asleep"}
    assert list(captions(data(files, caption_prefix="ohwx,")).values()) == ["a photo of ohwx, smiling", "ohwx, asleep"]
    with pytest.raises(InputError, match=r"\[trigger\] \(a\.png\).*--caption_prefix"):
        data(files, skip_bad_samples=True)


def test_mostly_empty_captions_stop(data):
    files = {"a.png": "", "b.png": "<s></s>\n", "c.png": "a cat"}
    with pytest.raises(InputError, match=r"Most captions .* are empty \(a\.png, b\.png\)"):
        data(files)
    assert list(captions(data(files, caption_prefix="ohwx")).values()) == ["ohwx", "ohwx", "ohwx a cat"]


def test_a_captioners_special_tokens_are_removed(data):
    files = {"a.png": "</s><s>\nA dog.</s><pad><pad>", "b.png": "[CLS] a <s0><s1> cat </s> <3\n<|im_end|>"}
    assert list(captions(data(files)).values()) == ["A dog.", "a <s0><s1> cat <3"]


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("red,\r\nlong hair\r\n", {"caption_lines": "tags"}, {"red, long hair"}),
        ("a\n\nb", {"caption_lines": "tags", "shuffle_caption": True}, {"a, b", "b, a"}),
        ("A dog on a beach.\nA wet dog.", {"caption_lines": "captions"}, {"A dog on a beach.", "A wet dog."}),
        ("a\nb", {"caption_lines": "one"}, {"a\nb"}),
    ],
)
def test_a_flag_says_what_the_lines_of_caption_files_are(data, text, flags, expected):
    with pytest.raises(InputError, match="--caption_lines tags"):
        data({"a.png": text})
    assert drawn_captions(data({"a.png": text}, **flags)) == expected


def test_lines_in_a_table_need_that_flag_only_to_be_shuffled(data):
    files = {"a.png": None, "metadata.csv": 'file_name,text\na.png,"a\nb"'}
    assert captions(data(files)) == {"a.png": "a\nb"}
    with pytest.raises(InputError, match="--caption_lines tags"):
        data(files, shuffle_caption=True)


@pytest.mark.parametrize("text", ["A dog runs.\n\nIt is wet.", "A wet dog runs along the\nbeach at dusk."])
def test_paragraphs_are_one_caption(data, text):
    assert captions(data({"a.png": text})) == {"a.png": text}


def test_a_caption_that_is_not_unicode_stops_with_the_flag(data):
    files = {"a.png": "fine", "b.png": "1girl, 沙发上的猫".encode("gbk")}
    with pytest.raises(InputError, match=r"b\.txt, line 1: .*--text_encoding"):
        data(files)
    assert captions(data(files, text_encoding="gbk"))["b.png"] == "1girl, 沙发上的猫"


def test_so_does_a_table_that_dreambooth_finds(data):
    files = {"a.png": None, "metadata.json": '[{"file_name": "a.png", "prompt": "кот"}]'.encode("cp1251")}
    with pytest.raises(InputError, match="--text_encoding"):
        data(files, "sd3")
    assert captions(data(files, "sd3", text_encoding="cp1251")) == {"a.png": "sks dog, кот"}


@pytest.mark.parametrize(
    ("folders", "flags", "stops"),
    [
        (["5_ohwx sign", "1_ohwx lamp"], {}, True),
        (["5_sign", "lamp"], {}, True),
        (["0_off", "1_on"], {}, True),
        (["05_sign", "01_lamp"], {}, True),
        (["09_cats", "10_dogs", "11_cows"], {}, False),
        (["10_dog"], {"max_train_steps": None, "num_train_epochs": 3}, True),
        (["5_sign", "1_lamp"], {"folder_repeats": False}, False),
        (["5_sign", "5_lamp"], {}, False),
        (["10_dog"], {"max_train_steps": None}, False),
        (["600_dog"], {"max_train_steps": None, "train_batch_size": 1}, True),
        (["2023_holiday", "2024_trip", "01_cats", "02_dogs"], {}, False),
    ],
)
def test_counts_in_folder_names_need_a_choice_where_they_matter(data, folders, flags, stops):
    files = {f"{name}/a.png": None for name in folders}
    if stops:
        with pytest.raises(InputError, match="--folder_repeats false"):
            data(files, "sd3", **flags)
    else:
        assert len(data(files, "sd3", **flags)) == len(folders)


def test_repeats_have_a_limit(data):
    with pytest.raises(InputError, match=r"--repeats.*limit is 100,000,000"):
        data({"999999_dog/a.png": None}, "sd3", folder_repeats=True, repeats=1_000_000)


def deep_grey(bits):
    return Image.fromarray(np.linspace(0, 2**bits - 1, 16 * 24).astype("uint16").reshape(16, 24))


@pytest.mark.parametrize("most_checked", [0, 10])
def test_a_set_of_nearly_black_16_bit_images_stops(data, most_checked, monkeypatch):
    monkeypatch.setattr(check, "MAX_IMAGES_CHECKED_AT_START", most_checked)
    assert len(data({"a.png": deep_grey(12), "b.png": deep_grey(16), "c.tif": deep_grey(16)}, "sd3")) == 3
    with pytest.raises(InputError, match=r"a\.png: nearly black.*scale it"):
        data({"c.tif": deep_grey(14)}, "sd3")


def test_a_hint_is_read_as_inference_reads_it(data, tmp_path):
    hint = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 4), dtype=np.uint8))
    samples = data({"a.png": hint, "hint.png": hint, "metadata.csv": PAIR_TABLE}, "controlnet")
    seen = samples.batch([Draw(0, 0)]).columns["conditioning_image"][0].permute(1, 2, 0)
    assert np.array_equal(seen, load_image(str(tmp_path / "hint.png")))


def test_a_hint_that_inference_would_see_blank_stops(data):
    (lines := Image.new("RGB", MASK.size)).putalpha(MASK)
    with pytest.raises(InputError, match=r"hint\.png: it is drawn only in its transparency"):
        data({"a.png": None, "hint.png": lines, "metadata.csv": PAIR_TABLE}, "controlnet")


def test_the_older_rules_read_the_data_as_it_is(data):
    files = {"a.png": "<s>[trigger]\ncafé".encode("cp1252"), "_controls/a.png": "x\ny", "b.png": None}
    assert captions(data(files, data_rules=1)) == {"a.png": "<s>[trigger]\ncafé", "_controls/a.png": "x\ny"}


def test_a_file_of_prompts_gives_its_lines(tmp_path):
    base = "--pretrained_model_name_or_path=x"

    def prompts(flag, *words, trainer="lora"):
        needed = [base, "--train_data_dir=x"]
        return parse_options(script_module(trainer).Options, [*needed, flag, *map(str, words)]).sample_prompts

    (file := tmp_path / "my prompts.txt").write_text("# mine\na dog\n\na cat --w 768 --n blurry\n", "utf-16")
    assert prompts("--validation_prompts", "a sign with a.txt", file) == ["a sign with a.txt", "a dog", "a cat"]
    assert prompts("--validation_prompt", file) == ["a dog", "a cat"]
    assert prompts("--validation_prompt", file, "--validation_image=x", trainer="controlnet") == ["a dog", "a cat"]
    flux = [base, "--instance_data_dir=x", "--instance_prompt=x", f"--final_validation_prompt={file}"]
    assert parse_options(script_module("flux").Options, flux).final_prompts == ["a dog", "a cat"]
    assert SampleOptions(weights=[], prompt=[str(file)], output=tmp_path).prompt == ["a dog", "a cat"]
    with pytest.raises(InputError, match=r"--validation_prompts: cannot read absent\.txt"):
        prompts("--validation_prompts", "absent.txt")
