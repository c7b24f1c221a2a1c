"""Finding damage in a prepared table before it is trained on. Arrow itself trusts every byte that it maps."""

import json
import mmap
from pathlib import Path

import pyarrow
import xxhash

from steadytrain.core.files import file_checksum

# The checksum follows the end of the Arrow stream, where no reader looks, so the table stays one file.
CHECKSUM_MARK = b"xxh3_128"
TRAILER_BYTES = len(CHECKSUM_MARK) + 32
END_OF_STREAM = b"\xff" * 4 + bytes(4)
# 500 steps of the code 0, about six seconds. A failing disk zeroes more than that, and a codec does not.
ZEROS_OF_A_HOLE = 1000


def append_checksum(path: Path) -> None:
    checksum = file_checksum(path)
    with path.open("ab") as file:
        file.write(CHECKSUM_MARK + checksum.encode())


def damage_in_table(path: Path) -> str | None:
    """Say what is wrong with a file. Early tables and parler-tts's have no checksum, so only their form can tell."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if (trailer := data[-TRAILER_BYTES:]).startswith(CHECKSUM_MARK):
                with memoryview(data) as view:
                    checksum = xxhash.xxh3_128_hexdigest(view[:-TRAILER_BYTES])
                return None if trailer == CHECKSUM_MARK + checksum.encode() else "its checksum is wrong"
            table = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))).read_all()
            table.validate(full=True)
            if path.name.startswith("data-"):  # parler-tts's
                return None
            notes = json.loads((table.schema.metadata or {}).get(b"notes", "{}"))
            if not notes or notes.get("sealed") or data[-len(END_OF_STREAM) :] != END_OF_STREAM:
                return "part of it is missing"
            zeros_are_rare = notes["undescribed"][1]  # a run of empty descriptions is stored as zeros
            return "part of it is zeros" if zeros_are_rare and data.find(bytes(ZEROS_OF_A_HOLE)) >= 0 else None
    except (OSError, ValueError, LookupError, pyarrow.ArrowException) as error:
        return str(error).splitlines()[0].rstrip(".")
