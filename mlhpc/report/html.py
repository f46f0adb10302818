"""What the report and the leaderboard share: self-contained pages that show other people's text as text.

A page's template extends "base.html.j2" and fills the blocks `title`, `header`, `main` and, if it likes, `footer`.
Every page carries its style and script within it, and its policy allows those two and nothing else: no request, no
`style=` or `onclick=` attribute. The head of `pages.css` lists the classes; `sort.js` says how to sort a table.
"""

import base64
import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from mlhpc import __version__
from mlhpc.rules import epoch_unit
from mlhpc.submission.scoring.result import UNVERIFIED
from mlhpc.utils.credentials import redact
from mlhpc.utils.text import ABSENT, byte_size, counted, duration, energy, number, percent, with_spread

_TEMPLATES = Path(__file__).with_name("templates")
# Control characters, halves of surrogate pairs (from file names that are not UTF-8) and overrides of text direction.
_ILLEGIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def legible(text: str) -> str:
    return _ILLEGIBLE.sub("\N{REPLACEMENT CHARACTER}", text)


@functools.lru_cache(4096)
def _as_text(text: str) -> str:
    return legible(redact(text))


def _shown(value: Any) -> Any:
    if value is None:
        return ABSENT
    return value if isinstance(value, Markup | int | float) else _as_text(str(value))


@functools.cache
def _environment() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters.update({form.__name__: form for form in (number, duration, percent, byte_size, energy, counted)})
    made.filters.update(shown=_shown, with_spread=with_spread)
    made.globals.update(version=__version__, unverified=UNVERIFIED, epoch_unit=epoch_unit, duration=duration)
    return made


@functools.cache
def _inline(*names: str) -> tuple[Markup, str]:
    """Return the files' joined text, and the hash by which the page's policy allows it."""
    text = "\n".join((_TEMPLATES / name).read_text(encoding="utf-8") for name in names)
    return Markup(text), f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def render(template: str, /, styles: Sequence[str] = (), scripts: Sequence[str] = (), **values: Any) -> str:
    """Render a whole page, in which None shows as a dash. `styles` and `scripts` follow the shared ones."""
    style, style_hash = _inline("pages.css", *styles)
    script, script_hash = _inline("sort.js", *scripts)
    inline = {"style": style, "style_hash": style_hash, "script": script, "script_hash": script_hash}
    return _environment().get_template(template).render(inline=inline, **values)
