"""Opens a text file that may be compressed, and detects its encoding, in bounded memory."""

import bz2
import gzip
import lzma
import re
from collections.abc import Iterator
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import IO, Any

import chardet

from surefoot.progress import log

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MAX_RECORD_LENGTH = 2**24  # Characters in one line, cell or JSON value.
CHUNK_LENGTH = 2**23  # Readers end a chunk of rows after this many characters, to bound memory.
BLOCK_SIZE = 2**20  # Bytes or characters per read.

_ENCODINGS = [
    *["utf-8", "utf-8-sig", "utf-16", "koi8-r", "cp932", "euc-jp", "gb18030", "big5", "cp949"],
    *["cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"],
]
# Symbols such as £ and ° give chardet no language to recognize, and every code page then scores
# below this confidence. It is added to the score of Windows-1252, the most common one, as a prior.
_MIN_CONFIDENCE = 0.015


def open_text(path: Path, max_bytes: int) -> IO[str]:
    """Open a text file, with decompression and a detected encoding.

    Args:
        path: The file. A suffix in OPENERS selects the decompressor.
        max_bytes: The maximum size after decompression.

    Returns:
        The open file. Reading it raises an error for bytes that cannot be decoded.

    Raises:
        ValueError: If the size exceeds `max_bytes`, or the encoding cannot be identified.
    """
    opener = OPENERS.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:
        file.seek(max_bytes)  # A decompressor discards the bytes that it skips.
        if file.read(1):
            raise ValueError(
                f"it expands to more than the limit of {max_bytes / 2**30:g} GB. "
                "Split it into smaller files."
            )
        file.seek(0)
        blocks = iter(partial(file.read, BLOCK_SIZE), b"")
        # Only non-ASCII bytes distinguish the encodings, so sample the first block with any.
        sample = next(filterfalse(bytes.isascii, blocks), b"")
        sample += file.read(1024)  # The block may end inside its only non-ASCII character.
    return opener(path, "rt", encoding=_detect_encoding(sample, path.name))


def read_lines(file: IO[str]) -> Iterator[str]:
    """Read lines of bounded length.

    Args:
        file: An open text file.

    Yields:
        Each line, with its line ending.

    Raises:
        ValueError: If a line has MAX_RECORD_LENGTH characters or more.
    """
    lines = iter(partial(file.readline, MAX_RECORD_LENGTH), "")
    for line_number, line in enumerate(lines, start=1):
        if len(line) == MAX_RECORD_LENGTH:
            raise ValueError(
                f"line {line_number} exceeds the limit of {MAX_RECORD_LENGTH:,} characters. "
                "Write one row per line."
            )
        yield line


def _detect_encoding(sample: bytes, file_name: str) -> str:
    """Detect the encoding from the distinct non-ASCII fields, since ASCII ones mislead chardet."""
    fields = re.findall(rb"[^\x00-\x1f,;]+[\t\n\r,;]?", sample)
    fields = list(dict.fromkeys(filterfalse(bytes.isascii, fields)))
    candidates = chardet.detect_all(
        b"".join(fields),
        ignore_threshold=True,
        include_encodings=_ENCODINGS,
        compat_names=False,
        no_match_encoding=None,
    )
    scores = {candidate["encoding"]: candidate["confidence"] for candidate in candidates}
    if "cp1252" in scores:
        scores["cp1252"] += _MIN_CONFIDENCE
    encoding = max(scores, key=scores.__getitem__)
    if encoding is None or scores[encoding] < _MIN_CONFIDENCE:
        raise ValueError("its text encoding cannot be identified. Save it as UTF-8.")
    if not encoding.startswith("utf"):
        example = fields[0].decode(encoding, "replace").strip(",;\t\r\n ")
        log.warning(
            f"{file_name} is not UTF-8 and is decoded as {encoding}, as in {example[-60:]!r}. "
            "If that text is wrong, save the file as UTF-8."
        )
    return encoding
