"""Which encoding a text file is read in."""

import pytest

from steadytrain.core.errors import InputError
from steadytrain.core.options.parser import parse_options
from steadytrain.core.options.shared import RunOptions
from steadytrain.core.text import read_text_file

# Detectors that go by statistics garble the short ones, even in UTF-8.
WESTERN = ["20°", "£5", "™", "é", "½ cup", "un café crème", "“groß” \u2013 ÀÉÎÕÜ", "São João"]
CODE_PAGES = {
    "cp1252": "un café crème",
    "cp1251": "a cat, кот",
    "shift_jis": "ネコの写真",
    "gbk": "1girl, solo, 沙发上的猫",
    "cp1250": "żółw",
    "mac_roman": "café",
}


def decoded(folder, data, encoding=None):
    (folder / "a.txt").write_bytes(data)
    return read_text_file(folder / "a.txt", encoding)


@pytest.mark.parametrize("form", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_as_it_is_also_beside_files_in_a_code_page(tmp_path, form):
    for text in [*WESTERN, *CODE_PAGES.values()]:
        assert decoded(tmp_path, text.encode(form)) == decoded(tmp_path, text.encode(form), "cp1252") == text
    assert decoded(tmp_path, "沙发上的".encode(form), "gbk") == "沙发上的"


def test_a_text_that_is_utf_8_by_chance_is_read_as_named(tmp_path):
    assert decoded(tmp_path, "一只猫".encode("gbk"), "gbk") == "一只猫"


@pytest.mark.parametrize(("encoding", "text"), CODE_PAGES.items())
def test_a_code_page_is_read_by_name_and_never_guessed(tmp_path, encoding, text):
    assert decoded(tmp_path, text.encode(encoding), encoding) == text
    with pytest.raises(InputError, match=r"a\.txt, line 1: .*--text_encoding cp1252"):
        decoded(tmp_path, text.encode(encoding))


@pytest.mark.parametrize("name", ["cyrilic", "base64", "a\0"])
def test_what_is_no_encoding_is_refused(name):
    with pytest.raises(InputError, match=r"--text_encoding takes (a name such as|text)"):
        parse_options(RunOptions, [f"--text_encoding={name}"])


def test_a_config_file_may_be_in_a_code_page_that_is_named(tmp_path):
    def output_dir(inside, *flags):
        (tmp_path / "run.toml").write_bytes(f'output_dir = "кот"\n{inside}'.encode("cp1251"))
        return parse_options(RunOptions, [f"--config={tmp_path / 'run.toml'}", *flags]).output_dir

    assert output_dir('text_encoding = "cp1251"') == output_dir("", "--text_encoding=cp1251") == "кот"
    with pytest.raises(InputError, match=r"--config: .*line 1: .*--text_encoding"):
        output_dir("")
