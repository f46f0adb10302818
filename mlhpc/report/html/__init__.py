"""What the report and the leaderboard share: self-contained pages that show other people's text as text.

A page's template extends "base.html.j2" and fills the blocks `title`, `header`, `main` and, if it likes, `footer`.
Every page carries its style and script within it, and its policy allows those two and nothing else: no request, no
`style=` or `onclick=` attribute. The head of `pages.css` lists the classes; `sort.js` says how to sort a table.
"""

import base64
import functools
import hashlib
import importlib.resources
import re
from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from mlhpc import __version__
from mlhpc.submission.scoring.result import UNVERIFIED
from mlhpc.utils.text import ABSENT, byte_size, counted, duration, energy, number, percent

# Control characters, halves of surrogate pairs (from file names that are not UTF-8) and overrides of text direction.
_ILLEGIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def legible(text: str) -> str:
    return _ILLEGIBLE.sub("\N{REPLACEMENT CHARACTER}", text)


def _shown(value: Any) -> Any:
    if value is None:
        return ABSENT
    return value if isinstance(value, Markup | int | float) else legible(str(value))


@functools.cache
def environment(package: str) -> jinja2.Environment:
    """Return the environment for the templates in a package's folder. None shows as a dash."""
    made = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name, ".") for name in (package, __name__)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters.update({form.__name__: form for form in (number, duration, percent, byte_size, energy, counted)})
    made.globals.update(version=__version__, unverified=UNVERIFIED)
    return made


@functools.cache
def _inline(package: str, shared: str, own: tuple[str, ...]) -> tuple[Markup, str]:
    """The files' text, and its name in the policy."""
    files = [importlib.resources.files(__name__) / shared, *(importlib.resources.files(package) / name for name in own)]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    return Markup(text), f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def render(
    package: str, template: str, /, styles: Sequence[str] = (), scripts: Sequence[str] = (), **values: Any
) -> str:
    """A whole page. `styles` and `scripts` name files of `package`, which follow the shared ones."""
    style, style_hash = _inline(package, "pages.css", tuple(styles))
    script, script_hash = _inline(package, "sort.js", tuple(scripts))
    inline = {"style": style, "style_hash": style_hash, "script": script, "script_hash": script_hash}
    return environment(package).get_template(template).render(inline=inline, **values)
