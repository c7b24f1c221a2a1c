"""Which encoding a text file is read in, and what is said about it."""

import pytest

from steadytrain.core.errors import InputError
from steadytrain.core.options.parser import parse_options
from steadytrain.core.options.shared import RunOptions
from steadytrain.core.text import CodePage, read_text_file

# Detectors that go by statistics garble the short ones, even in UTF-8.
WESTERN = ["20°", "£5", "™", "é", "½ cup", "un café crème", "“groß” \u2013 ÀÉÎÕÜ", "São João"]
ELSEWHERE = {
    "cp1251": "a cat, кот",
    "shift_jis": "ネコの写真",
    "gbk": "沙发上的猫",
    "cp1250": "żółw",
    "mac_roman": "café",
}


def decoded(folder, data, encoding=None):
    (folder / "a.txt").write_bytes(data)
    code_page = CodePage(encoding, until_report=True)
    return read_text_file(folder / "a.txt", code_page), "".join(code_page.report())


@pytest.mark.parametrize("form", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_as_it_is_and_without_a_word(tmp_path, form):
    for text in [*WESTERN, *ELSEWHERE.values()]:
        assert decoded(tmp_path, text.encode(form)) == (text, "")
        assert decoded(tmp_path, text.encode(form), "cp1251")[0] == text


def test_a_text_that_is_utf_8_by_chance_is_shown(tmp_path):
    read, report = decoded(tmp_path, "一只猫".encode("gbk"), "gbk")
    assert "valid UTF-8" in report
    assert read in report


def test_cp1252_needs_no_flag_and_is_reported(tmp_path):
    for text in WESTERN:
        read, report = decoded(tmp_path, text.encode("cp1252"))
        assert read == text
        assert all(part in report for part in ("not Unicode", "cp1252", "a.txt, line 1", text, "--text_encoding"))


@pytest.mark.parametrize(("encoding", "text"), ELSEWHERE.items())
def test_another_code_page_is_read_by_name_and_never_garbled_in_silence(tmp_path, encoding, text):
    read, report = decoded(tmp_path, text.encode(encoding), encoding)
    assert read == text
    assert f"read as {encoding}" in report
    try:
        _, complaint = decoded(tmp_path, text.encode(encoding))
    except InputError as error:
        complaint = str(error)
    assert "--text_encoding" in complaint


def test_files_that_are_read_after_the_report_get_one_warning(tmp_path, capsys):
    code_page = CodePage(until_report=True)
    assert code_page.report() == []
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_bytes("кот".encode("cp1251"))
        read_text_file(tmp_path / name, code_page)
    assert capsys.readouterr().err.count("'êîò'") == 1


@pytest.mark.parametrize("name", ["cyrilic", "base64", "a\0"])
def test_what_is_no_encoding_is_refused(name):
    with pytest.raises(InputError, match="--text_encoding takes a name such as"):
        parse_options(RunOptions, [f"--text_encoding={name}"])


@pytest.mark.parametrize(("inside", "flags"), [('text_encoding = "cp1251"', []), ("", ["--text_encoding=cp1251"])])
def test_a_config_file_may_be_in_a_code_page(tmp_path, inside, flags):
    (tmp_path / "run.toml").write_bytes(f'output_dir = "кот"\n{inside}'.encode("cp1251"))
    assert parse_options(RunOptions, [f"--config={tmp_path / 'run.toml'}", *flags]).output_dir == "кот"
