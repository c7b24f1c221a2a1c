"""A prepared table with a hole in it is prepared again or refused, and never trained on."""

import pyarrow
import pytest

from steadytrain.core.errors import InputError
from steadytrain.parler.data.checksum import damage_in_table
from steadytrain.parler.data.prepared import PreparedClips
from tests.support.speech import GOLDEN, texts, write_clips


def zeroed(data, start, length=1000):
    return (data[:start] + bytes(length) + data[start + length :])[: len(data)]


@pytest.fixture
def table(prepare, tmp_path):
    return prepare(write_clips(tmp_path / "clips"), save_to_disk=tmp_path / "prepared").clips.paths[0]


@pytest.mark.parametrize("release", ["0.1", "this"])
def test_a_hole_or_a_cut_is_found_wherever_it_is(release, table, tmp_path):
    source = table if release == "this" else next((GOLDEN / "format-1/prepared").iterdir())
    assert damage_in_table(source) is None
    whole, copy = source.read_bytes(), tmp_path / "copy.arrow"
    for start in range(0, len(whole) - 8, 37):
        for damaged in (zeroed(whole, start), whole[:start]):
            copy.write_bytes(damaged)
            assert damage_in_table(copy), start


def test_one_changed_byte_is_found(table):
    data = bytearray(table.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    table.write_bytes(data)
    assert damage_in_table(table) == "its checksum is wrong"


def test_a_table_of_release_0_1_may_have_empty_descriptions(tmp_path):
    rows = PreparedClips(list((GOLDEN / "format-1/prepared").iterdir())).table.take([0] * 300)
    rows = rows.set_column(2, "description", pyarrow.array([""] * 300))
    rows = rows.replace_schema_metadata({"notes": '{"format_version": 1, "undescribed": [300, ""]}'})
    with pyarrow.ipc.new_stream(str(tmp_path / "train.arrow"), rows.schema) as writer:
        writer.write_table(rows)
    assert damage_in_table(tmp_path / "train.arrow") is None


def test_it_is_refused_without_its_source_and_prepared_again_with_it(table, prepare, tmp_path, capsys):
    labels, whole = PreparedClips([table]).table["labels"].to_pylist(), table.read_bytes()
    table.write_bytes(zeroed(whole, len(whole) - 1500))

    with pytest.raises(InputError, match=r"is damaged.*--train_dataset_name"):
        prepare(None, save_to_disk=table.parent)
    assert texts(prepare(tmp_path / "clips", save_to_disk=table.parent), "labels") == labels
    assert "is prepared again" in capsys.readouterr().err
