import itertools
import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadytrain.core.data.listing import TextSources
from steadytrain.core.data.media_folder import open_media_folder
from steadytrain.core.data.tables import Column
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder


def fill(root, *empty_files, texts=None):
    for name, text in {**dict.fromkeys(empty_files, ""), **(texts or {})}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    return root


def table(*rows):
    return "\n".join(["file_name,text", *rows])


def open_clips(root, text_columns=(Column("text"),), **options):  # noqa: B008
    return open_media_folder(
        root, suffixes={".wav", ".mp3"}, file_column=Column("file_name"), text_columns=text_columns, **options
    )


def pairs(folder):
    return [(folder.name(index), *folder.texts(index)) for index in range(len(folder))]


def test_a_curly_quote_in_a_path_is_pointed_at(tmp_path):
    with pytest.raises(InputError, match="--train_data_dir") as refusal:
        existing_folder(f"{tmp_path}\u201d", "--train_data_dir")
    _, path, pointer, _ = str(refusal.value).splitlines()
    assert path[pointer.index("^")] == "\u201d"


def test_a_real_folder_may_have_a_quote_in_its_name(tmp_path):
    (tmp_path / "Ann's").mkdir()
    assert existing_folder(str(tmp_path / "Ann's"), "--data") == tmp_path / "Ann's"


@pytest.mark.parametrize(("path", "cause"), [("", "is empty"), ("x" * 999, "does not exist"), (__file__, "is a file")])
def test_what_is_no_folder_is_refused(path, cause):
    with pytest.raises(InputError, match=f"--data.*{cause}"):
        existing_folder(path, "--data")


def test_text_files_pair_in_any_case_and_at_any_depth(tmp_path):
    texts = {"A.TXT": "upper", "x [1]/b.v2.txt": "dots", "c.wav.txt": "whole name", "c.txt": "stem", "d.caption": "007"}
    folder = open_clips(fill(tmp_path, "a.WAV", "x [1]/b.v2.wav", "c.wav", "c.mp3", "d.wav", "e.wav", texts=texts))
    assert dict(pairs(folder)) == {
        "a.WAV": "upper",
        "c.mp3": "stem",
        "c.wav": "whole name",
        "d.wav": "007",
        "x [1]/b.v2.wav": "dots",
    }
    assert folder.without_text == ["e.wav"]


def test_hidden_files_thumbnails_and_strays_are_passed_over(tmp_path):
    strays = ["._a.wav", ".cache/b.wav", "__MACOSX/a.wav", "@eaDir/a.wav", "Thumbnails/a.wav", "Thumbs.db", "wav"]
    assert pairs(open_clips(fill(tmp_path, "a.wav", *strays), keep_without_text=True)) == [("a.wav",)]


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    fill(tmp_path, "data/a.wav", "elsewhere/b.wav")
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/again").symlink_to(tmp_path / "data")
    folder = open_clips(tmp_path / "data", keep_without_text=True)
    assert pairs(folder) == [("a.wav",), ("more/b.wav",)]


def test_a_name_that_is_not_unicode_still_opens(tmp_path):
    name = os.fsdecode(b"caf\xe9.wav")
    assert open_clips(fill(tmp_path, name), []).path(0).is_file()


def test_missing_files_and_files_without_a_row_are_told_apart(tmp_path):
    texts = {"metadata.csv": table("gone.wav,x", "a.wav,"), "b.txt": "the table has the last word"}
    folder = open_clips(fill(tmp_path, "a.wav", "b.wav", texts=texts))
    assert [folder.name(index) for index in folder.missing] == ["gone.wav"]
    assert [folder.name(index) for index in folder.with_empty_cell()] == ["a.wav"]
    assert folder.without_text == ["b.wav"]


def test_each_folder_may_have_its_own_kind_of_texts(tmp_path):
    texts = {
        "x/METADATA.CSV": table("1.wav,from csv"),
        "y/metadata.jsonl": '{"file_name": "1.wav", "text": ["p", "q"]}',
        "z/1.txt": "from txt",
    }
    folder = open_clips(fill(tmp_path, "x/1.wav", "y/1.wav", "z/1.wav", texts=texts))
    assert pairs(folder) == [("x/1.wav", "from csv"), ("y/1.wav", "p", "q"), ("z/1.wav", "from txt")]


def test_several_text_columns(tmp_path):
    fill(tmp_path, "a.wav", texts={"metadata.csv": "Voice,file_name,text\ncalm,a.wav,hello"})
    folder = open_clips(tmp_path, [Column("text"), Column("voice"), Column("mood", required=False)])
    assert [folder.texts(0, column) for column in range(3)] == [("hello",), ("calm",), ()]


@pytest.mark.parametrize(
    "written",
    [
        r"wavs\Café.wav",
        "./wavs//Café.wav",
        "WAVS/CAFÉ.WAV",
        "wavs/Café",
        "Café",
        "clips/wavs/Café.wav",
        r"C:\Users\me\clips\wavs\Café.wav",
        "/content/clips/wavs/Café.wav",
    ],
)
def test_a_row_finds_its_file_however_the_path_is_written(tmp_path, written):
    on_a_mac = "wavs/Cafe\u0301.wav"
    folder = open_clips(fill(tmp_path / "clips", on_a_mac, texts={"metadata.csv": table(f"{written},x")}))
    assert pairs(folder) == [(on_a_mac, "x")]
    assert not len(folder.missing)


@pytest.mark.parametrize("written", ["cats/1.wav", "1.wav"])
def test_a_missing_file_is_not_replaced_by_a_namesake(tmp_path, written):
    folder = open_clips(fill(tmp_path, "2.wav", "dogs/1.wav", texts={"metadata.csv": table(f"{written},x")}))
    assert [folder.name(index) for index in folder.missing] == [written]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"metadata.csv": table("a,x")}, r"line 2: 'a' could mean a\.mp3, a\.wav"),
        ({"metadata.csv": table("a.wav,x", ",y")}, "line 3: a row needs one name"),
        ({"metadata.csv": "", "metadata.jsonl": ""}, "several tables"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, texts, message):
    with pytest.raises(InputError, match=message):
        open_clips(fill(tmp_path, "a.wav", "a.mp3", texts=texts))


@pytest.mark.parametrize(
    ("folders", "split", "chosen"),
    [
        (["train", "train/cats", "test", "extra"], "train", ["train", "train/cats"]),
        (["data/train2017", "data/val2017"], "train", ["data/train2017"]),
        (["train", "val"], "validation", ["val"]),
        (["clips", "validation"], "train", ["clips"]),
        (["10_train station", "10_harbour"], "train", ["10_harbour", "10_train station"]),
        (["test"], "train", ["test"]),
    ],
)
def test_split_folders(tmp_path, folders, split, chosen):
    folder = open_clips(fill(tmp_path, *(f"{name}/a.wav" for name in folders)), [], split=split)
    assert [folder.name(index) for index in range(len(folder))] == [f"{name}/a.wav" for name in chosen]
    assert folder.other_splits == sorted(f"{name}/" for name in set(folders) - set(chosen))


def test_other_splits_rows_and_tables_do_not_count(tmp_path):
    texts = {"metadata.csv": table("train/a.wav,x", "test/b.wav,y", "test/gone.wav,z"), "test/metadata.csv": "no,use"}
    assert pairs(open_clips(fill(tmp_path, "train/a.wav", "test/b.wav", texts=texts))) == [("train/a.wav", "x")]


def test_rows_keep_their_order_only_on_request(tmp_path):
    texts = {"z/metadata.csv": table("b.wav,first", "a.wav,second"), "c.txt": "loose"}
    root = fill(tmp_path, "z/a.wav", "z/b.wav", "c.wav", texts=texts)
    assert [text for _, text in pairs(open_clips(root))] == ["loose", "second", "first"]
    assert [text for _, text in pairs(open_clips(root, in_row_order=True))] == ["first", "second", "loose"]


def test_unwanted_subfolders_are_passed_over_even_if_a_table_lists_them(tmp_path):
    root = fill(tmp_path, "a.wav", "held/b.wav", texts={"metadata.csv": table("a.wav,one", "held/b.wav,two")})
    assert pairs(open_clips(root, without=[root / "held", root, root.parent])) == [("a.wav", "one")]


def test_the_samples_of_any_run_are_passed_over(tmp_path):
    root = fill(tmp_path, "samples/a.wav", "run/samples/b.wav", "run/options.json", "run/metrics.jsonl")
    folder = open_clips(root, [])
    assert [folder.name(index) for index in range(len(folder))] == ["samples/a.wav"]


def test_an_absent_split_is_refused(tmp_path):
    with pytest.raises(InputError, match="no folder for the split 'test'"):
        open_clips(fill(tmp_path, "a.wav"), split="test")


NAMES = st.from_regex(r"([xy] \[é\]/){0,2}[ab0][ab0 (.]{0,3}\.wav", fullmatch=True)


@pytest.mark.slow
@given(st.dictionaries(NAMES, st.sampled_from(["paired", "missing", "unlisted"]), max_size=8), st.randoms())
def test_every_file_and_row_is_accounted_for_in_any_row_order(fates, random):
    def named(*wanted):
        return sorted(name for name, fate in fates.items() if fate in wanted)

    rows = [f"{name},about {name}" for name in named("paired", "missing")]
    random.shuffle(rows)
    with tempfile.TemporaryDirectory() as root:
        texts = {"metadata.csv": table(*rows)}
        folder = open_clips(fill(Path(root), "z.wav", *named("paired", "unlisted"), texts=texts))
    assert pairs(folder) == [(name, f"about {name}") for name in named("paired", "missing")]
    assert [folder.name(index) for index in folder.missing] == named("missing")
    assert folder.without_text == [*named("unlisted"), "z.wav"]


SPLIT_TABLES = [
    ("train/metadata.csv", "test/metadata.csv", "../files/"),
    ("data/train/metadata.csv", "data/test/metadata.csv", "../../files/"),
    ("train2017/metadata.csv", "test2017/metadata.csv", "../files/"),
    ("train.csv", "test.csv", "files/"),
    ("metadata_train.csv", "metadata_test.csv", "files/"),
    ("my-train-set.csv", "my-test-set.csv", "files/"),
    ("lists/train.csv", "lists/test.csv", "../files/"),
    ("lists/train.csv", "lists/test.csv", "files/"),
    ("train.csv", "test.csv", "{root}/files/"),
    ("train.csv", "test.csv", ""),
]


@pytest.mark.parametrize(("train", "test", "way"), SPLIT_TABLES)
def test_tables_of_splits_share_one_folder_of_files(tmp_path, train, test, way):
    way = way.format(root=tmp_path)
    fill(tmp_path, "files/a.wav", "files/b.wav", texts={train: table(f"{way}a.wav,x"), test: table(f"{way}b.wav,y")})
    folder = open_clips(tmp_path, keep_without_text=True)
    assert pairs(folder) == [("files/a.wav", "x")]
    assert test in folder.other_splits
    assert pairs(open_clips(tmp_path, split="test")) == [("files/b.wav", "y")]


def test_the_rows_of_a_held_out_table_do_not_join_those_of_the_main_one(tmp_path):
    texts = {"metadata.csv": table("files/a.wav,x"), "test/metadata.csv": table("../files/b.wav,y")}
    assert pairs(open_clips(fill(tmp_path, "files/a.wav", "files/b.wav", texts=texts))) == [("files/a.wav", "x")]


def test_shards_are_one_table_and_other_namesakes_are_refused(tmp_path):
    shards = {f"train-0000{n}-of-00002.csv": table(f"{n}.wav,x") for n in range(2)}
    assert len(open_clips(fill(tmp_path, "0.wav", "1.wav", texts=shards))) == 2
    with pytest.raises(InputError, match=r"several tables: .*train_old\.csv"):
        open_clips(fill(tmp_path, "train_old.csv"))


JSON_LIST = '[{"file_name": "a.wav", "text": "listed"}]'


@pytest.mark.parametrize(
    ("texts", "read", "unread"),
    [
        ({"metadata.json": JSON_LIST, "eval_prompts.csv": ""}, "listed", "eval_prompts.csv"),
        ({"metadata.json": "{}", "a.txt": "beside"}, "beside", "metadata.json"),
        ({"metadata.csv": table("a.wav,row"), "a.txt": "beside"}, "row", "a.txt"),
        ({"metadata.csv": table("a.wav,row"), "train.csv": ""}, "row", "train.csv"),
        ({"a.txt": "beside", "a.caption": "second"}, "beside", "a.caption"),
        ({"a.txt": "beside", "texts/b.txt": "lost"}, "beside", "texts/b.txt"),
        ({"a.txt": "beside", "Captions.xlsx": ""}, "beside", "Captions.xlsx"),
    ],
)
def test_every_table_and_text_file_is_read_or_named(tmp_path, texts, read, unread):
    folder = open_clips(fill(tmp_path, "a.wav", texts=texts))
    assert pairs(folder) == [("a.wav", read)]
    assert list(folder.unread.values()) == [[unread]]


@pytest.mark.parametrize("count", [2, 12])
def test_folders_that_link_to_each_other_are_refused(tmp_path, count):
    fill(tmp_path, *(f"{number}/a.wav" for number in range(count)))
    for here, there in itertools.permutations(range(count), 2):
        (tmp_path / f"{here}/to-{there}").symlink_to(f"../{there}")
    with pytest.raises(InputError, match=r"link to each other.*Remove"):
        open_clips(tmp_path, ())


def test_links_that_double_the_ways_at_each_level_are_refused(tmp_path):
    fill(tmp_path, *(f"{level}/a.wav" for level in range(31)))
    for level, name in itertools.product(range(30), "xy"):
        (tmp_path / f"{level}/{name}").symlink_to(f"../{level + 1}")
    with pytest.raises(InputError, match="link to each other"):
        open_clips(tmp_path / "0", ())


def test_a_link_that_leads_to_itself_is_a_file_that_cannot_be_read(tmp_path):
    for name in ("loop", "b.wav"):
        (tmp_path / name).symlink_to(name)
    folder = open_clips(fill(tmp_path, "a.wav"), (), without=[tmp_path / "loop"])
    assert [folder.name(index) for index in range(len(folder))] == ["a.wav", "b.wav"]


@pytest.mark.parametrize(
    ("files", "texts", "overlooked"),
    [
        (["a.wav", "b.wav"], {"a.txt": "x"}, {"without a text file": ["b.wav"]}),
        (["x/1.wav", "y/1.wav"], {"metadata.csv": table("x/1.wav,x")}, {"without a row": ["y/1.wav"]}),
        (["bus/a.wav", "train/a.wav"], {"bus/a.txt": "x", "train/a.txt": "x"}, {"outside the folder": ["bus/a.wav"]}),
        (["bus/a.wav", "train/a.wav"], {"metadata.csv": table("bus/a.wav,x", "train/a.wav,x")}, {"out": ["bus/a.wav"]}),
        (["train/a.wav", "val/a.wav", "test2/a.wav"], {"train/a.txt": "x"}, {}),
        (["a.wav", "b.wav"], {"train.csv": table("a,x"), "test.csv": table("b,y")}, {}),
        (
            ["a.wav", "b.wav", "c.wav"],
            {"train.csv": table("a,x"), "test.csv": table("b,y")},
            {"without a row": ["c.wav"]},
        ),
        (["f/a.wav", "f/b.wav"], {"metadata.csv": table("f/a.wav,x"), "test/metadata.csv": table("../f/b.wav,y")}, {}),
        (["a.wav", "noisy/a.wav"], {"metadata.csv": "file_name,before,text\na.wav,noisy\\a.wav,x"}, {}),
        (["a.wav", "é.wav"], {"metadata.jsonl": r'{"file_name": "a.wav", "text": "x", "also": ["\u00e9.wav"]}'}, {}),
    ],
)
def test_files_are_overlooked_unless_a_split_or_a_table_accounts_for_them(tmp_path, files, texts, overlooked):
    found = open_clips(fill(tmp_path, *files, texts=texts)).overlooked
    assert list(found.values()) == list(overlooked.values())
    assert all(map(str.startswith, found, overlooked))


@pytest.mark.parametrize(
    ("column", "expected"),
    [("text", ["plain", "b"]), ("Long Caption", ["long a", "long b"]), ("absent", ["plain"])],
)
def test_a_json_file_beside_each_file_gives_the_column(tmp_path, column, expected):
    texts = {f"{name}.json": json.dumps({"text": name, "long_caption": f"long {name}"}, indent=1) for name in "ab"}
    fill(tmp_path, "a.wav", "b.wav", texts=texts | {"a.txt": "plain"})
    folder = open_clips(tmp_path, [Column(column)], sources=TextSources(json_files=True))
    assert [text for _, text in pairs(folder)] == expected
