"""A write-up as HTML that can neither run nor fetch anything."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from markdown_it.token import Token
from markupsafe import Markup

from mlhpc.report.html import legible
from mlhpc.submission.packaging import write_up
from mlhpc.utils.credentials import redact

_SAFE_LINK = re.compile(r"(?i)https?://|mailto:")
_EMBEDDED = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")
_REL = "nofollow noopener noreferrer"


def _image(token: Token, images: Mapping[str, Path], in_link: bool) -> Iterator[Token]:
    """Embed a bundled image in the page, and turn a remote one into a link."""
    address = str(token.attrs["src"])
    if address in images and (kind := write_up.IMAGE_TYPES.get(images[address].suffix.lower())):
        content = write_up.read_file(images[address], write_up.LARGEST_IMAGE)
        token.attrs["src"] = f"data:{kind};base64,{base64.b64encode(content).decode()}"
        yield token
    elif _EMBEDDED.fullmatch(address):
        yield token
    else:
        words = Token("text", "", 0, content=f"[image: {token.content or address}]")
        opening, closing = Token("link_open", "a", 1, {"href": address, "rel": _REL}), Token("link_close", "a", -1)
        yield from [opening, words, closing] if _SAFE_LINK.match(address) and not in_link else [words]


def _inline(tokens: Sequence[Token], images: Mapping[str, Path]) -> Iterator[Token]:
    in_link = False
    for token in tokens:
        if token.type == "image":
            yield from _image(token, images, in_link)
        elif token.type == "link_open":
            if in_link := bool(_SAFE_LINK.match(str(token.attrs["href"]))):
                token.attrs["rel"] = _REL
                yield token
        elif token.type == "link_close":
            if in_link:
                yield token
            in_link = False
        else:
            yield token


def html(text: str, images: Mapping[str, Path]) -> Markup:
    parser = write_up.parser()
    tokens = parser.parse(redact(text))
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):  # the page has its own first two levels
            token.tag = f"h{min(6, int(token.tag[1]) + 2)}"
        if alignment := token.attrs.pop("style", None):  # of a table's column; the page's policy forbids style=
            token.attrs["class"] = str(alignment).replace("text-align:", "align-")
        if token.children:
            token.children = list(_inline(token.children, images))
    return Markup(legible(parser.renderer.render(tokens, parser.options, {})))
