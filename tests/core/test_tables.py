import csv
import io
import json
import tracemalloc
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadytrain.core.data.tables import Column, read_table_columns
from steadytrain.core.errors import InputError
from steadytrain.core.text import MAX_LINE_CHARACTERS, MAX_TEXT_CHARACTERS, read_text_file, tidy_text

COLUMNS = [Column("file_name"), Column("text", "--caption_column")]
CLEAN = 'file_name,text\na.png,"café, at night"\nb.png,007\nc.png,NA\nd.png,"a ""real"" one"\ne.png,\n'
ROWS = [
    ("a.png", "café, at night"),
    ("b.png", "007"),
    ("c.png", "NA"),
    ("d.png", 'a "real" one'),
    ("e.png",),
]


def table_rows(path, columns=COLUMNS, encoding=None):
    for _, cells in read_table_columns(path, columns, encoding):
        yield from (sum(row, ()) for row in zip(*cells, strict=True) if any(row))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(content, name="metadata.csv", columns=COLUMNS, encoding=None):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(table_rows(folder / name, columns, encoding))

    return read


def written_with(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def clean_with(**dialect):
    return written_with(csv.reader(io.StringIO(CLEAN)), **dialect)


SAVED_FORMS = {
    **{name: CLEAN.encode(name) for name in ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]},
    "semicolons": clean_with(delimiter=";"),
    "excel unicode text": clean_with(delimiter="\t").encode("utf-16"),
    "bars": clean_with(delimiter="|"),
    "all quoted": clean_with(quoting=csv.QUOTE_ALL),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "title": "My photos: file_name and text\nfile_name\n,\n" + CLEAN,
    "separator hint": "sep=;\n" + clean_with(delimiter=";"),
    "empty rows": CLEAN.replace("\n", "\n,\n\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "pandas index": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
    "header case": CLEAN.replace("file_name,text", "File Name, TEXT "),
    "spaces around cells": CLEAN.replace("png,", "png , ").replace("\n", " \n"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "joined files": CLEAN.replace("c.png", "\ufefffile_name,text\nc.png") + "\x1a",
    "copied from a chat": f"```csv\n{CLEAN}```\n",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_table_reads_the_same_however_it_was_saved(read, form):
    assert read(SAVED_FORMS[form]) == ROWS


def test_a_late_accent_decides_the_encoding(read):
    rows = read(
        ("file_name,text\n" + "a.png,plain\n" * 20_000 + "b.png,Größe “groß”").encode("cp1252"), encoding="cp1252"
    )
    assert rows[-1] == ("b.png", "Größe “groß”")


def test_tabs_need_no_quoting(read):
    content = 'file_name\ttext\na.png\t"Stop," he said\nb.png\t"open\nc.png\tlast\n'
    assert read(content, "metadata.tsv") == [("a.png", '"Stop," he said'), ("b.png", '"open'), ("c.png", "last")]


@given(
    st.lists(st.sampled_from(['"open', 'a 12"', '"', "plain", '"a" b', 'a "b', 'a, "b']), min_size=2, max_size=5),
    st.sampled_from("\t|,;"),
    st.sampled_from(["{}.png", "wavs/{}", "{}"]),
    st.permutations(["file_name", "text", "speaker"]),
)
def test_stray_quotes_never_merge_rows(read, texts, delimiter, name, header):
    rows = [{"file_name": name.format(number), "text": text, "speaker": "ann"} for number, text in enumerate(texts)]
    lines = [header, *([row[title] for title in header] for row in rows)]
    try:
        outcome = read("\n".join(map(delimiter.join, lines)))
    except InputError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert delimiter in ",;"
        assert ", line " in outcome
    else:
        assert [row[0] for row in outcome] == [row["file_name"] for row in rows]


@pytest.mark.parametrize(
    "layout", [json.dumps, partial(json.dumps, indent=2), lambda rows: "\n".join(map(json.dumps, rows))]
)
def test_a_json_file_holds_a_list_or_lines(read, layout):
    rows = [{"file_name": "a.png", "text": ["x", "y"]}, {"file_name": "b.png", "text": 7}]
    assert read(layout(rows), "metadata.json") == [("a.png", "x", "y"), ("b.png", "7")]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('a|"In 1, he|"In one, he\nb|"2."|"Two."\nc|same|\n', ['"In one, he', '"Two."', "same"]),
        ("a|one\nb|two\nc|three\n", ["one", "two", "three"]),
        ("a|one|ann\nb|two|ann\nc|three|ann\n", ["one", "two", "three"]),
        ("a|say one|17\nb|say two|204\nc|say three|9\n", ["say one", "say two", "say three"]),
        ("a|say one|A calm voice\nb|say two|A deep voice\nc|three|Fast\n", ["say one", "say two", "three"]),
        ("a|ann|say one\nb|bob|say two\nc|ann|three\n", ["say one", "say two", "three"]),
        ("a|1|one\nb|2|two\nc|3|three\n", ["one", "two", "three"]),
        ('a|"he|she said"|"he|she said"\nb|two|two\nc|"x|y"\n', ["he|she said", "two", "x|y"]),
        ('My clips\n"a"|"one"\nb|"say ""two"""\nc|three\n', ["one", 'say "two"', "three"]),
    ],
)
def test_ljspeech_layout(read, content, texts):
    columns = [*COLUMNS, Column("description", required=False)]
    assert read(content, columns=columns) == list(zip("abc", texts, strict=True))


def test_json_lines_keep_numbers_as_written_and_take_lists(read):
    content = (
        '{"file_name": "a.png", "text": 1.50}\n\n{"Text": ["x", "", "y"], "File_Name": "b.png"},\n'
        '{"file_name": "c.png", "text": NaN}\n{"file_name": "d.png"}\n{"file_name": "e.png", "text": "cut \\ud83d"}'
    )
    expected = [("a.png", "1.50"), ("b.png", "x", "y"), ("c.png",), ("d.png",), ("e.png", "cut \ufffd")]
    assert read(content, "metadata.jsonl") == expected


def parquet_bytes(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


def test_parquet_takes_lists_and_nulls(read):
    content = parquet_bytes(TEXT=[["007", "NA"], None], file_name=["a.png", "b.png"], score=[1, 2])
    assert read(content, "metadata.parquet") == [("a.png", "007", "NA"), ("b.png",)]


HEADER = "file_name,text\na.png,fine\n"
ONE_ROW = '{"file_name": "a.png", "text": "fine"}\n'
FAULTS = {
    "bare comma": ("csv", HEADER + "b.png,red, round\n", "line 3: the row has 3 cells, but the header has 2"),
    "after two lines": ("csv", HEADER + 'b.png,"x\ny"\nc.png,x,y\n', "line 5: the row has 3 cells"),
    "open quote": ("csv", HEADER + 'b.png,"red\nc.png,x\n', "line 3: a quoted cell does not end"),
    "wrong column": ("csv", "file_name,caption\n", "no column 'text'.*'file_name', 'caption'.*--caption_column"),
    "no header": ("csv", "a.png,red\n", "no column 'file_name'.*add a header line"),
    "column twice": ("csv", "file_name,text,text\n", "2 columns named 'text'"),
    "utf-8 then cp1252": (
        "csv",
        (HEADER + "b.png,é\n").encode() + b"c.png,\xe9\n",
        "line 4: .*not text in UTF-8.*retype",
    ),
    "japanese": ("csv", (HEADER + "b.png,ネコの写真").encode("shift_jis"), "line 3: .*--text_encoding"),
    "cut utf-16": ("csv", HEADER.encode("utf-16")[:-1], "damaged or cut short"),
    "workbook": ("csv", b"PK\x03\x04....", "an Excel workbook"),
    "long text": ("csv", HEADER + "b.png," + "x" * (MAX_TEXT_CHARACTERS + 1), "line 3: .*limit of 100,000"),
    "longer text": ("csv", HEADER + "b.png," + "x" * 200_000, "line 3: .*limit of 100,000"),
    "long line": ("jsonl", "x" * (MAX_LINE_CHARACTERS + 1), "line 1: .*limit of 10,000,000"),
    "ljspeech bars": ("csv", "a|x\nb|x|y|z\n", "line 2: expected `name"),
    "four cells": ("csv", "a|x|x|ann\nb|y|y|bob\n", "line 1: .*4 cells. Add a header"),
    "merged rows": ("csv", HEADER + 'b.png,"red\nc.png,x\nd.png,5"\n', "line 3: a quoted cell does not end"),
    "cut list": ("json", "[\n" + ONE_ROW, "line 3: not valid JSON"),
    "no list": ("json", '{"a.png": {"text": "x"}}', "no column 'file_name'.*Each row is an object such as"),
    "speaker or word": ("csv", "a|ann|yes\nb|ann|no\n", "second cell or the third.*header"),
    "word or speaker": ("csv", "a|yes|A calm voice\nb|no|A deep voice\n", "second cell or the third.*header"),
    "backslash": ("jsonl", ONE_ROW + r'{"file_name": "pics\a.png"}', "line 2: not valid JSON"),
    "deep": ("jsonl", "[" * 100_000, "line 1: not valid JSON"),
    "not an object": ("jsonl", ONE_ROW + '["b.png"]', "line 2: a row must be one object"),
    "nested text": ("jsonl", '{"file_name": "a", "text": {"en": "x"}}', "line 1: expected a text"),
    "wrong key": ("jsonl", '{"file_name": "a", "caption": "x"}', "no column 'text'.*'caption'"),
    "no name key": ("jsonl", ONE_ROW + '{"path": "b"}', "line 2, has no column 'file_name'"),
    "cut parquet": ("parquet", parquet_bytes(text=["x"])[:-9], "cannot be read as parquet"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_errors_name_file_line_and_cause(read, fault):
    suffix, content, message = FAULTS[fault]
    with pytest.raises(InputError, match=rf"metadata\.{suffix}.*{message}"):
        read(content, f"metadata.{suffix}")


def test_rows_are_streamed(tmp_path):
    table = tmp_path / "metadata.csv"
    table.write_text("file_name,text\n" + f"a.png,{'word ' * 400}\n" * 10_000)
    tracemalloc.start()
    count = sum(1 for _ in table_rows(table))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000
    assert peak < table.stat().st_size / 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_as_notepad_saves_it(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("at dusk, \r\na café".encode(encoding))
    assert read_text_file(tmp_path / "a.txt") == "at dusk,\na café"


def test_an_overlong_text_file_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("word\n" * MAX_TEXT_CHARACTERS)
    with pytest.raises(InputError, match=r"a\.txt has more than the limit"):
        read_text_file(tmp_path / "a.txt")


AWKWARD_TEXTS = st.lists(
    st.lists(st.sampled_from([*"ab07 ,;|\t\"'\\\n#é猫🙂", "NA", "text"]), max_size=12).map("".join), max_size=6
)


@given(
    AWKWARD_TEXTS,
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_every_format_gives_back_the_texts_written(read, texts, delimiter, encoding, line_end, quoting):
    names = [f"{number}.png" for number in range(len(texts))]
    rows = list(zip(names, texts, strict=True))
    expected = [tuple(filter(None, (name, tidy_text(text)))) for name, text in rows]
    table = written_with([("file_name", "text"), *rows], delimiter=delimiter, lineterminator=line_end, quoting=quoting)
    lines = line_end.join(json.dumps({"file_name": name, "text": text}, ensure_ascii=False) for name, text in rows)

    assert read(table.encode(encoding)) == expected
    assert read(lines.encode(encoding), "metadata.jsonl") == expected
    assert read(parquet_bytes(file_name=names, text=texts), "metadata.parquet") == expected


@given(st.sampled_from(["csv", "jsonl", "parquet"]), st.integers(0, 2000), st.binary(min_size=1, max_size=8))
def test_a_damaged_table_is_read_or_refused_by_name(read, suffix, position, junk):
    whole = {"csv": CLEAN.encode(), "jsonl": ONE_ROW.encode() * 3}.get(suffix) or parquet_bytes(
        file_name=["a.png"], text=["x"]
    )
    position %= len(whole)
    try:
        outcome = read(whole[:position] + junk + whole[position + len(junk) :], f"metadata.{suffix}")
    except InputError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert f"metadata.{suffix}" in outcome
    else:
        assert all(text == tidy_text(text) for row in outcome for text in row)


def test_a_text_that_is_mostly_numbers_is_taken_as_spelled_out(tmp_path):
    (path := tmp_path / "metadata.csv").write_text("a|Paid $1,250.|Paid one thousand two hundred fifty dollars.\n")
    assert list(table_rows(path)) == [("a", "Paid one thousand two hundred fifty dollars.")]
