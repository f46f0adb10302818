"""The Markdown write-up of a research entry, and the local images that it shows."""

import codecs
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

from markdown_it import MarkdownIt
from markdown_it.token import Token

from mlhpc.errors import InputError
from mlhpc.utils.text import byte_size

IMAGE_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
}
LARGEST_TEXT, LARGEST_IMAGE, LARGEST_PAGE = 10**6, 5 * 10**6, 50 * 10**6


def parser() -> MarkdownIt:
    """Return a parser of CommonMark with tables, in which raw HTML stays text."""
    return MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


def locate(folder: Path, name: str) -> Path:
    """Return the file that `name` means, which may have been written with Windows' backslashes."""
    return folder / (name if os.path.lexists(folder / name) else name.replace("\\", "/"))


def read_file(path: Path, largest: int) -> bytes:
    try:
        if not path.is_file():
            raise InputError(f"{path}: there is no such file")
        if (size := path.stat().st_size) > largest:
            raise InputError(f"{path} has {byte_size(size)}, and may have {byte_size(largest)}; make it smaller")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None


def read(path: Path) -> str:
    content = read_file(path, LARGEST_TEXT)
    try:  # Windows PowerShell's `>` writes UTF-16
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not text in UTF-8; save it as Markdown in that encoding")
    if not text.strip():
        raise InputError(f"{path} is empty; say in it what you did and what you found")
    if len(text.encode()) > LARGEST_TEXT:  # as the bundle stores it
        raise InputError(f"{path} may have {byte_size(LARGEST_TEXT)} in UTF-8; make it smaller")
    return re.sub(r"\r\n?", "\n", text)


def _tokens(tokens: list[Token]) -> Iterator[Token]:
    for token in tokens:
        yield token
        if token.type != "image":
            yield from _tokens(token.children or [])


def check_size(text: str, images: Mapping[str, Path]) -> None:
    """Refuse a write-up whose page would be huge. A link or an image counts each time that it is used."""
    sizes = {address: path.stat().st_size for address, path in images.items() if path.is_file()}
    uses = (str(value) for token in _tokens(parser().parse(text)) for value in token.attrs.values())
    if sum(len(value) + sizes.get(value, 0) for value in uses) > LARGEST_PAGE:
        raise InputError(f"the write-up's images and links add up to over {byte_size(LARGEST_PAGE)}; use fewer")


def local_images(text: str, folder: Path) -> dict[str, Path]:
    """Map the address of each local image in a write-up to its file. The write-up lies in `folder`."""
    found = {}
    shown = (str(token.attrs["src"]) for token in _tokens(parser().parse(text)) if token.type == "image")
    for address in dict.fromkeys(shown):
        if re.match(r"(?i)[a-z]:[/\\]", unquote(address)):
            raise InputError(f"the image {unquote(address)} is on a Windows drive; give its path from the write-up")
        if address and not re.match(r"(?i)[a-z][a-z0-9+.-]*:|//", address):
            found[address] = path = locate(folder, unquote(address))
            if path.suffix.lower() not in IMAGE_TYPES:
                raise InputError(f"{path} cannot be shown as an image; use one of {', '.join(IMAGE_TYPES)}")
    return found
