"""The chains that a user wants predicted, from FASTA and A3M files as the field's tools write them."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from mlhpc.benchmarks.openfold.data import a3m
from mlhpc.errors import InputError
from mlhpc.utils.text import byte_size

_ALIGNMENT_SUFFIX = ".a3m"
SUFFIXES = tuple(
    kind + packing for packing in ("", ".gz") for kind in (_ALIGNMENT_SUFFIX, ".fasta", ".fa", ".faa", ".fas")
)
_LONGEST_CHAIN = 2048  # memory grows with the square, and in attention with the cube
_MAX_FILE_BYTES, _MOST_RECORDS = 2**30, 10**6
_TITLE = re.compile(rb"^[ \t]*>(.*)", re.MULTILINE)
_COMMENT = re.compile(rb"^;.*", re.MULTILINE)
_ANNOTATIONS = (b"ss_pred", b"ss_conf", b"ss_dssp", b"sa_dssp", b"aa_dssp", b"aa_pred")  # HH-suite's records
_COMPLEX = re.compile(rb"\s*#\d+(,\d+)+\t")  # ColabFold's first line, with the length of each chain


def checked_sequence(text: str) -> str:
    sequence = "".join(text.split()).removesuffix("*")
    if odd := re.search("[^A-Za-z]", sequence):
        remark = "; the network predicts single chains" if odd[0] in ":/" else ""
        raise InputError(f"the sequence has {odd[0]!r} at place {odd.start() + 1}, which is not an amino acid{remark}")
    if not 0 < len(sequence) <= _LONGEST_CHAIN:
        raise InputError(f"the sequence has {len(sequence):,} residues; give 1 to {_LONGEST_CHAIN:,}")
    return sequence.upper()


def _records(text: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the title and the letters of each record that is a protein. Raises `ValueError` if the text has none."""
    if _COMPLEX.match(text):
        raise ValueError("it aligns a complex, and the network predicts single chains")
    text = _COMMENT.sub(b"", text.replace(b"\r", b"\n").replace(b"\0", b""))  # MMseqs2 adds NULs
    for title, letters in zip(_TITLE.findall(text), a3m.records(text), strict=False):
        if not title.startswith(_ANNOTATIONS):
            yield title.strip(), letters.removesuffix(b"*")


def alignment(sequence: str, text: bytes) -> a3m.Msa:
    """Return the alignment of a checked sequence, which becomes its first row."""
    try:
        rows = [b">\n" + letters.replace(b".", b"") for _, letters in _records(text)]  # a dot faces an insertion
        if text.strip() and not rows:
            raise ValueError("it has no record that starts with a '>' line")
        return a3m.read_msa([b">\n" + sequence.encode(), *rows], sequence)
    except ValueError as error:
        raise InputError(f"the alignment cannot be read as A3M ({error})") from None


def _text(path: Path) -> bytes:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error})") from None
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {byte_size(_MAX_FILE_BYTES)}")
    if content.count(b">") > _MOST_RECORDS:
        raise InputError(f"{path} has more than the limit of {_MOST_RECORDS:,} records")
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return content.decode(encoding, "replace").encode()


def read(path: Path) -> list[dict[str, str | bytes]]:
    """Return a file's chains, once all are checked. An A3M file is one chain, which is its first record."""
    text, is_alignment = _text(path), path.name.lower().removesuffix(".gz").endswith(_ALIGNMENT_SUFFIX)
    try:
        records = list(_records(text))
    except ValueError as error:
        raise InputError(f"{path} cannot be read as FASTA or A3M ({error})") from None
    if not records:
        raise InputError(f"{path} holds no sequence; each starts with a '>' line")
    chains: list[dict[str, str | bytes]] = []
    for number, (title, letters) in enumerate(records[:1] if is_alignment else records, 1):
        name = title.decode()
        try:
            sequence = checked_sequence((letters.replace(b".", b"") if is_alignment else letters).decode())
        except InputError as error:
            raise InputError(f"{path}, record {number} ({name[:40]!r}): {error}") from None
        chains.append({"name": name, "sequence": sequence, "alignment": text if is_alignment else b""})
    return chains
