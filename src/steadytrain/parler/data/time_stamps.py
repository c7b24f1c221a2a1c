"""Taking a transcriber's time stamps out of a text, and leaving the times of day that someone says."""

import re

_CLOCK = r"(?<![\d:])(?:\d{1,3}:){1,3}\d\d(?:[.,]\d{1,3})?(?![\d:]\d|\d)"
_TIME = rf"(?:{_CLOCK}|(?<![\d.])\d+\.\d+s?|(?<![\d.])(?:\d+[hm] ?)*\d+s)"
_RANGE = rf"{_TIME} *(?:-*>|-|\u2013|\u2192|,) *{_TIME}"
# No one says these: [00:12], <|1.20|>, (0:01:05), [0.0s -> 2.5s], 00:01:05, and SRT's number with its times.
_CERTAIN = re.compile(
    rf"(?:^\d+\n)?{_TIME} *(?:-+>|\u2192) *{_TIME}(?: +\w+:\S+)*"
    rf"|\[ *(?:{_RANGE}|(?:\d+, *)?{_TIME}) *\]|<\|?{_TIME}\|?>|#{_CLOCK}(?:-\d)?#|^\d+\.\d+ *- *\d+\.\d+:"
    rf"|[\[{{\u3010][\w :-]{{0,20}}?(?:{_RANGE}|{_CLOCK})[\w :-]{{0,20}}[]}}\u3011]"  # also [inaudible 12:03]
    rf"|\((?=0+:|0\.0|\d+:\d\d:|[^)]*\ds)(?:{_RANGE}|{_CLOCK}|\d+\.\d+s)\)"
    rf"|(?<![\d:])(?=00?:\d\d[:.]\d){_CLOCK}(?: *[-\u2013,] *{_CLOCK})?",
    re.MULTILINE,
)
# These are stamps only where they count from zero or open several lines.
_OPENING = re.compile(
    rf"^ *(?:\(?{_CLOCK}(?: *[-\u2013,] *{_CLOCK})?\)?(?! *[AaPp]\.?[Mm]\b)"
    r"|\d+\.\d+[ \t,-]+\d+\.\d+|\d+\t\d+|\d+ \d{4,})(?!\S{2})",
    re.MULTILINE,
)
_SPEAKER = re.compile(rf"^(?:[A-Z\d][\w'-]* +){{1,3}}[(\[]?(?P<time>{_CLOCK})[)\]]?(?::|$)", re.MULTILINE)
_INSIDE = re.compile(rf"(?=00?:){_CLOCK}")
_ALIGNED_UNIT = re.compile(r"[\d.]+\s+[\d.]+\s+\S+(?:\s+-?[\d.]+)?")
_MARK = "\0"  # no text that was read holds it


def without_time_stamps(text: str) -> str:
    """A text without stamps stays exactly as it is. Raises ValueError where they cannot be told from the words."""
    if not re.search(r"\d[\s:.s]\d|\ds", text):
        return text
    if "\n" in text and all(_ALIGNED_UNIT.fullmatch(line.strip()) for line in text.splitlines() if line):
        raise ValueError("it aligns single sounds or words with their times. Write the transcript as plain text.")
    marked = text
    if _are_stamps([match["time"] for match in _SPEAKER.finditer(marked)]):
        marked = _SPEAKER.sub(_MARK, marked)
    marked = _CERTAIN.sub(_MARK, marked)
    if _are_stamps(_OPENING.findall(marked)) or re.search(rf"(?m)^{_CLOCK}\n", marked):
        marked = _OPENING.sub(_MARK, marked)
    if marked != text:  # then the later stamps of that kind are some too
        marked = re.sub(rf"\((?:{_RANGE}|{_CLOCK})\)|(?=\d+:\d\d:){_CLOCK}", _MARK, marked)
    inside = _INSIDE.findall(marked)
    if inside and (marked != text or len(re.findall(_CLOCK, text)) > 1):
        raise ValueError(f"{inside[0]} looks like a time stamp. Take the stamps out, or write spoken times in words.")
    if marked == text:
        return text
    marked = re.sub(r"\AWEBVTT.*(?:\n\w+: .*)*", "", marked)
    return " ".join(re.sub(rf"{_MARK}(?: *[-\u2013:|](?=\s))?", " ", marked).split())


def _are_stamps(times: list[str]) -> bool:
    return len(times) > 1 or any(re.match(r"[ (]*0+([\s:]|\.0+\D)|.*\t", time) for time in times)
