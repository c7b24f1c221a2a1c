import io
import os
import pickle
import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass

import datasets
import numpy
import pytest
from PIL import Image

from steadytrain.core.errors import InputError
from steadytrain.diffusion.data import check as image_report
from steadytrain.diffusion.data import folders as image_sets
from steadytrain.diffusion.data.buckets import assign_buckets
from steadytrain.diffusion.data.decode import BadImageError, decode_image, image_size
from steadytrain.diffusion.data.folders import open_image_folder
from steadytrain.diffusion.data.opening import open_training_set
from steadytrain.diffusion.options import ImageOptions


def png(width=4):
    file = io.BytesIO()
    Image.new("RGB", (width, 2), "grey").save(file, "PNG")
    return file.getvalue()


def fill(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def check_images(images, skip_bad, resolution=1, by_area=False):
    flags = {"skip_bad_samples": skip_bad, "resolution": resolution, "aspect_buckets": by_area}
    return image_report.check_images(images, Options(**flags))


@dataclass(kw_only=True)
class Options(ImageOptions):
    pretrained_model_name_or_path: str = "none"
    subject_prompt: str | None = None
    reads_caption_files: bool = False


def from_folder(root, **flags):
    return open_image_folder(str(root), "--train_data_dir", Options(**flags))


@pytest.fixture
def from_dataset(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("datasets"))

    def open_it(name, data_dir=None, **flags):
        return open_training_set(Options(dataset_name=str(name), **{"cache_dir": cache} | flags), data_dir, "")

    return open_it


def contents(images):
    return [(images.name(index), images.size(index)[0], *images.captions(index)) for index in range(len(images))]


@pytest.fixture
def photos(tmp_path):
    return fill(
        tmp_path / "pics [v2]", {"a.png": png(1), "a.txt": "one", "b.PNG": png(2), "b.txt": "", "c.png": png(3)}
    )


@pytest.fixture
def flawed(tmp_path):
    rows = "file_name,text\na.png,fine\nblank.png,\ncut.png,x\ngone.png,x\nz.png,fine\n"
    images = dict.fromkeys(["a.png", "blank.png", "unlisted.png", "z.png", "raw.DNG"], png())
    return fill(tmp_path, {**images, "cut.png": png()[:45], "metadata.csv": rows})


def test_a_folder_with_brackets_in_its_name_has_data(photos):
    assert contents(from_folder(photos)) == [("a.png", 1, "one"), ("b.PNG", 2, "")]


def test_the_default_caption_stands_in_for_empty_and_absent_ones(photos):
    images = from_folder(photos, subject_prompt="sks")
    assert contents(images) == [("a.png", 1, "one"), ("b.PNG", 2, "sks"), ("c.png", 3, "sks")]


def test_without_a_caption_column_other_files_do_not_matter(photos):
    fill(photos, {"metadata.csv": '"broken', "notes.pdf": "", ".DS_Store": "", "Thumbs.db": ""})
    images = from_folder(photos, caption_column=None, subject_prompt="sks")
    assert contents(images) == [("a.png", 1, "sks"), ("b.PNG", 2, "sks"), ("c.png", 3, "sks")]


def test_columns_are_named_as_for_imagefolder(photos):
    fill(photos, {"metadata.csv": "before_file_name,after_file_name,prompt\na.png,c.png,x"})
    assert contents(from_folder(photos, image_column="after", caption_column="prompt")) == [("c.png", 3, "x")]
    with pytest.raises(InputError, match=r"'before_file_name', 'after_file_name', 'prompt'.*--image_column"):
        from_folder(photos, image_column="during")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"photos.zip": ""}, r"no images .*photos\.zip.*Unpack"),
        (
            {"a.png": png(), "captions.csv": ""},
            r"has a caption \(a\.png\).*\n.*not read, .*metadata\.csv.*: captions\.csv",
        ),
    ],
)
def test_a_folder_without_samples_says_what_it_holds(tmp_path, files, message):
    with pytest.raises(InputError, match=f"--train_data_dir: .*{message}"):
        from_folder(fill(tmp_path, files))


def test_selections_nest(photos):
    images = from_folder(photos, subject_prompt="").select([2, 0, 1]).select([1, 0])
    assert contents(images) == [("a.png", 1, "one"), ("c.png", 3, "")]
    assert images.read(1) == png(3)


def test_a_file_that_vanishes_or_is_too_large_is_named(photos, monkeypatch):
    images = from_folder(photos)
    (photos / "a.png").unlink()
    monkeypatch.setattr(image_sets, "MAX_IMAGE_BYTES", 10)
    for read in (images.read, images.size):
        with pytest.raises(BadImageError, match=r"a\.png: No such file"):
            read(0)
        with pytest.raises(BadImageError, match=r"b\.PNG: larger than the limit"):
            read(1)


def test_a_spawned_worker_reads_a_set_without_torch_or_datasets(photos, monkeypatch):
    monkeypatch.chdir(photos)
    worker = (
        "import pickle, sys; images = pickle.load(sys.stdin.buffer);"
        "print(images.size(0), images.captions(0), {'torch', 'datasets'} & set(sys.modules))"
    )
    sent = pickle.dumps(from_folder(".").select([0]))
    answer = subprocess.run([sys.executable, "-c", worker], input=sent, capture_output=True, check=True, cwd="/")
    assert answer.stdout.strip() == b"(1, 2) ('one',) set()"


def test_one_report_names_every_fault_before_training(flawed, capsys):
    with pytest.raises(InputError, match=r"2 of 5 images .*cut\.png, gone\.png.*--skip_bad_samples"):
        check_images(from_folder(flawed), skip_bad=False)
    report = capsys.readouterr().out
    assert "broken (1):\n    cut.png: cannot be decoded" in report
    assert "the metadata lists them (1): gone.png" in report
    assert "empty captions, trained on as they are (1): blank.png" in report
    assert "without a row in the table (add them to it) (1): unlisted.png" in report
    assert "PNG or JPEG) (1): raw.DNG" in report


def test_skipping_leaves_the_usable_images(flawed):
    usable = check_images(from_folder(flawed), skip_bad=True)
    assert contents(usable) == [("a.png", 4, "fine"), ("blank.png", 4, ""), ("z.png", 4, "fine")]


def test_only_the_selected_images_are_checked(flawed):
    for name in ("unlisted.png", "raw.DNG"):
        (flawed / name).unlink()
    images = from_folder(flawed)
    assert len(check_images(images.select([4, 0]), skip_bad=False)) == 2
    with pytest.raises(InputError, match=r"1 of 2 images .*: gone\.png"):
        check_images(images.select([3, 0]), skip_bad=False)
    with pytest.raises(InputError, match="nothing to train on"):
        check_images(images.select([2, 3]), skip_bad=True)


def test_an_unreadable_caption_file_is_a_bad_sample(photos, capsys):
    fill(photos, {"b.txt": "ネコの写真".encode("shift_jis")})
    assert len(check_images(from_folder(photos), skip_bad=True)) == 1
    assert "b.txt, line 1" in capsys.readouterr().out


def test_a_large_sets_broken_images_are_left_for_when_they_are_read(flawed, monkeypatch, capsys):
    monkeypatch.setattr(image_report, "MAX_IMAGES_CHECKED_AT_START", 4)
    usable = check_images(from_folder(flawed), skip_bad=True)
    assert [usable.name(index) for index in range(len(usable))] == ["a.png", "blank.png", "cut.png", "z.png"]
    report = capsys.readouterr().out
    assert all(part in report for part in ["gone.png", "blank.png", "unlisted.png", "checked when it is read"])


def test_a_long_list_of_faults_is_cut_short(tmp_path, capsys):
    rows = "".join(f"{number}.png,x\n" for number in range(51))
    files = {f"{number}.png": b"" for number in range(1, 26)}
    check_images(
        from_folder(fill(tmp_path, {**files, "0.png": png(), "metadata.csv": f"file_name,text\n{rows}"})), skip_bad=True
    )
    assert capsys.readouterr().out.count("and 5 more") == 2


@pytest.fixture
def packed(tmp_path):
    rows = {
        "Image": [{"bytes": png(1), "path": "a.png"}, {"bytes": png(2), "path": None}, None],
        "text": [["007", "NA"], [], ["x"]],
        "label": [1, 0, 0],
    }
    dataset = datasets.Dataset.from_dict(rows).cast_column("Image", datasets.Image())
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))
    dataset.to_parquet(tmp_path / "parquet/train.parquet")
    dataset.to_parquet(tmp_path / "held-out/test.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    fill(tmp_path, {"parquet/cover.png": png()})
    return tmp_path


@pytest.mark.parametrize("form", ["parquet", "saved"])
def test_a_packed_data_set(packed, from_dataset, form, capsys):
    images = pickle.loads(pickle.dumps(check_images(from_dataset(packed / form), skip_bad=True)))
    assert contents(images) == [("row 0 (a.png)", 1, "007", "NA"), ("row 1", 2, "")]
    assert images.read(1) == png(2)
    assert "row 2: the row has no image" in capsys.readouterr().out


def test_dreambooth_finds_a_data_sets_captions(packed, from_dataset):
    assert from_dataset(packed / "saved", caption_column=None, reads_caption_files=True).captions(0) == ("007", "NA")


def test_class_labels_are_captions_by_name(packed, from_dataset):
    assert from_dataset(packed / "saved", caption_column="label").captions(0) == ("dog",)
    assert from_dataset(packed / "saved", caption_column=None, subject_prompt="sks").captions(0) == ("sks",)


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ("saved", {"caption_column": "prompt"}, "'Image', 'text', 'label'.*--caption_column"),
        ("saved", {"caption_column": "image"}, "--caption_column.*not text"),
        ("saved", {"image_column": "text"}, "--image_column.*Columns with images: 'Image'"),
        ("held-out", {}, "no split 'train', only: test"),
        ("parquet", {"dataset_config_name": "large"}, "cannot be loaded.*large"),
        ("absent", {}, "--dataset_name: the folder .* does not exist"),
    ],
)
def test_a_wrong_data_set_option_is_refused(packed, from_dataset, form, options, message):
    with pytest.raises(InputError, match=message):
        from_dataset(packed / form, **options)


def test_a_hub_data_set_that_cannot_be_fetched_is_bad_input(from_dataset, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"(?s)--dataset_name: someone/photos cannot be loaded.*hf auth login"):
        from_dataset("someone/photos")


def test_a_data_set_card_chooses_the_files(photos, from_dataset):
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: c.png\n---\n"
    folder = fill(photos, {"README.md": card}).rename(photos.with_name("carded"))
    assert contents(from_dataset(folder, caption_column=None)) == [("row 0 (c.png)", 3, "")]


def test_images_in_an_archive(tmp_path, from_dataset):
    with zipfile.ZipFile(tmp_path / "train.zip", "w") as archive:
        archive.writestr("a.png", png(7))
        archive.writestr("b.png", png(8))
        archive.writestr("metadata.csv", "file_name,text\na.png,x\nb.png,y\n")
    assert contents(from_dataset(tmp_path)) == [("row 0 (a.png)", 7, "x"), ("row 1 (b.png)", 8, "y")]


def test_a_plain_folder_given_as_a_data_set_goes_through_the_folder_reader(photos, from_dataset):
    expected = contents(from_folder(photos))
    assert contents(from_dataset(photos)) == expected
    assert contents(from_dataset(photos.parent, data_dir=photos.name)) == expected
    assert contents(from_dataset("imagefolder", data_dir=str(photos))) == expected


CARD = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: rows.parquet\n---\n"


def write_parquet(folder, caption, card=CARD):
    rows = datasets.Dataset.from_dict({"image": [{"bytes": png(), "path": None}], "text": [caption]})
    rows.to_parquet(fill(folder, {"README.md": card}) / "rows.parquet")
    os.utime(folder / "rows.parquet", (1e9, 1e9))  # as unpacking an archive would
    return folder


def test_folders_of_one_name_and_card_keep_their_own_rows(tmp_path, from_dataset):
    folders = [write_parquet(tmp_path / animal / "set", animal) for animal in ("cats", "dogs")]
    assert [from_dataset(folder).captions(0) for folder in folders] == [("cats",), ("dogs",)]


@pytest.mark.parametrize("card", [CARD, "No header."])
def test_a_rewritten_parquet_file_gives_its_present_rows(card, tmp_path, from_dataset):
    cache = str(tmp_path / "cache")
    datasets.load_dataset(str(write_parquet(tmp_path / "set", "first", card)), cache_dir=cache)
    assert from_dataset(tmp_path / "set", cache_dir=cache).captions(0) == ("first",)
    for caption in ("other", "third"):
        assert from_dataset(write_parquet(tmp_path / "set", caption, card), cache_dir=cache).captions(0) == (caption,)


@pytest.mark.parametrize("form", ["train.csv", "train.parquet", "saved", "struct", "elsewhere"])
def test_an_image_column_may_hold_paths(form, tmp_path, from_dataset):
    folder = fill(tmp_path / "set", {"files/a.png": png(5)})
    cell = {"struct": {"bytes": None, "path": "files/a.png"}, "elsewhere": str(folder / "files/a.png")}
    rows = datasets.Dataset.from_dict({"image": [cell.get(form, "files/a.png")], "text": ["x"]})
    if form == "saved":
        rows.save_to_disk(folder)
    elif form == "train.csv":
        rows.to_csv(folder / form)
    else:
        folder = tmp_path / "tables" if form == "elsewhere" else folder
        rows.to_parquet(folder / "train.parquet")
    images = check_images(from_dataset(folder), skip_bad=False)
    assert (len(images), images.read(0), images.captions(0)) == (1, png(5), ("x",))


def test_captions_that_go_unread_are_named_with_the_flag(photos, packed, from_dataset, capsys):
    fill(photos, {"metadata.json": "[]"})
    check_images(from_folder(photos, caption_column=None, subject_prompt="sks"), skip_bad=False)
    assert re.search(r"not read.*\(3\): a\.txt, b\.txt, metadata\.json", capsys.readouterr().out)
    check_images(from_dataset(packed / "saved", caption_column=None, subject_prompt="sks"), skip_bad=True)
    assert re.search(r"not read, columns.*--caption_column.*: text", capsys.readouterr().out)


@pytest.mark.parametrize("most_checked", [0, 10])
def test_images_that_get_the_default_caption_are_named(photos, most_checked, monkeypatch, capsys):
    monkeypatch.setattr(image_report, "MAX_IMAGES_CHECKED_AT_START", most_checked)
    check_images(from_folder(fill(photos, {"b.txt": "two"}), subject_prompt="sks"), skip_bad=False)
    assert "without a caption, trained on with 'sks' (1): c.png" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("by_area", "small"), [(False, "(2): icon.png (12x12), strip.png (400x20)"), (True, "(1): icon")]
)
def test_small_and_nearly_black_images_are_counted(tmp_path, by_area, small, capsys):
    for name, size in {"icon.png": (12, 12), "strip.png": (400, 20), "fine.jpg": (64, 64)}.items():
        Image.new("RGB", size, "navy").save(tmp_path / name)
    for name, bits in {"10.png": 10, "12.tif": 12, "16.png": 16, "16.tif": 16}.items():
        Image.fromarray(numpy.linspace(0, 2**bits - 1, 64 * 64).astype("uint16").reshape(64, 64)).save(tmp_path / name)
    images = from_folder(tmp_path, caption_column=None, subject_prompt="x")
    assert len(check_images(images, skip_bad=False, resolution=64, by_area=by_area)) == 7
    report = capsys.readouterr().out
    assert f"smaller than --resolution 64 {small}" in report
    assert re.search(r"nearly black.*\(2\): 10\.png, 12\.tif\n", report)


@pytest.mark.parametrize("packed_up", [False, True])
def test_each_size_is_read_once_until_its_file_changes(packed_up, tmp_path, from_dataset, monkeypatch):
    folder = fill(tmp_path / "set", {"a.png": png(1), "b.png": png(4)})
    if packed_up:
        datasets.Dataset.from_dict({"image": ["a.png", "b.png"]}).to_parquet(folder / "train.parquet")
    measured, size = [], type(from_dataset(folder, caption_column=None)).size
    monkeypatch.setattr(
        type(from_dataset(folder, caption_column=None)),
        "size",
        lambda *image: measured.append(image[1]) or size(*image),
    )

    def buckets():
        return assign_buckets(from_dataset(folder, caption_column=None), [(1, 2), (2, 1)], tmp_path / "cache").tolist()

    assert buckets() == buckets() == [0, 1]
    fill(folder, {"a.png": png(40)})
    assert buckets() == [1, 1]
    assert measured == [0, 1, 0]


@pytest.mark.parametrize("how", [{}, {"progressive": True}, {"comment": "x" * 3000}, {"exif": 6}])
def test_a_jpegs_size_is_that_of_its_decoded_image(how):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = how.get("exif", 1)
    Image.new("RGB", (30, 20)).save(file, "JPEG", **how | ({"exif": exif} if "exif" in how else {}))
    assert image_size(file.getvalue(), "a") == decode_image(file.getvalue(), "a").size


def test_a_splits_own_folder_may_hold_only_its_table(tmp_path, from_dataset):
    rows = {f"{split}/metadata.csv": f"file_name,text\n../files/{split}.png,{split}" for split in ("train", "test")}
    fill(tmp_path, {"files/train.png": png(1), "files/test.png": png(2), **rows})
    for images in (from_dataset(tmp_path), from_dataset(tmp_path / "train"), from_folder(tmp_path / "train")):
        assert [row[1:] for row in contents(images)] == [(1, "train")]
