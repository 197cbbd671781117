"""Opens a text table that may be compressed."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from pathlib import Path
from typing import Any

import pyarrow as pa

MOST_UNPACKED_BYTES = 2**30
DAMAGE = (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, NotImplementedError)


def _only_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden files to an archive.
        names = [n for n in archive.namelist() if n[-1] != "/" and Path(n).name[0] != "."]
        if len(names) != 1:
            raise ValueError(f"{path}: expected one file in the archive, found {len(names)}")
        member = archive.getinfo(names[0])
        if member.flag_bits & 1:
            raise ValueError(f"{path}: has a password; unpack it")
        # With other methods, zipfile unpacks any amount in one step.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{path}: is not compressed with Deflate; unpack it")
        return archive.open(member)


OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
    ".zst": lambda path: pa.input_stream(path, "zstd"),
}


def open_bytes(path: Path) -> Any:
    opener = OPENERS.get(path.suffix.lower())
    return opener(path) if opener else path.open("rb")


def check_size(path: Path) -> None:
    """A file's stated size may lie, so this unpacks it without keeping anything."""
    if path.suffix.lower() not in OPENERS:
        return
    with open_bytes(path) as file:
        size = 0
        while block := file.read(2**20):
            if (size := size + len(block)) > MOST_UNPACKED_BYTES:
                raise ValueError(f"{path}: unpacks to over 1 GiB; unpack it, or save it as Parquet")
