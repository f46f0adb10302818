"""The last pass over a package or a bundle, which takes the credentials out of every file in it."""

import re
from collections import defaultdict
from pathlib import Path

from mlhpc.formats.redaction import SCRIPT_SUFFIXES, Redactor
from mlhpc.utils.text import printable

Withheld = dict[str, list[str]]  # what was withheld, and from which files

_CREDENTIALS_FILE = re.compile(
    r"(?i)id_(rsa|dsa|ecdsa|ed25519)(_\w+)?|.*\.(pem|key|p12|pfx|jks|keytab|kdbx|env|token|secret)|x509up_\w+|krb5cc_\w+"
    r"|(.*[_.-])?(credentials?|secrets?|token|passwords?|api[_-]?key|netrc)(\.(txt|json|ya?ml|toml|ini|cfg|conf))?"
)
_RECORD = re.compile(r"(launch|sweep|result(\.[0-9]+)?)\.json")


def _holds_settings(path: Path) -> bool:
    """Tell whether a file is a launch's own, and not the user's code, which a reviewer must be able to read."""
    if path.suffix in SCRIPT_SUFFIXES:
        return path.parent.parent.name == "runs" or re.fullmatch(r"job-[0-9]+\.sbatch", path.name) is not None
    return path.suffix in (".yaml", ".yml") or _RECORD.fullmatch(path.name) is not None


def clean(root: Path, redactor: Redactor) -> Withheld:
    """Rewrite or delete the files under `root` that may hold a credential. None of them may be a link out of it."""
    paths = sorted(path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    # Settings come first and records next, so that a secret is known before the texts that may quote it are read.
    settings = sorted(filter(_holds_settings, paths), key=lambda path: path.suffix == ".json")
    withheld: dict[str, set[str]] = defaultdict(set)
    for path, has_structure in [*((path, True) for path in settings), *((path, False) for path in paths)]:
        redactor.withheld.clear()
        text = path.read_bytes().decode(errors="surrogateescape")
        cleaned = redactor.file(path.name, text) if has_structure else redactor.text(text, path.suffix == ".py")
        names = redactor.withheld if cleaned != text else []
        if not has_structure and (_CREDENTIALS_FILE.fullmatch(path.name) or (names and "\0" in text)):
            path.unlink()
            names = ["the whole file"]
        elif cleaned != text:
            path.write_bytes(cleaned.encode(errors="surrogateescape"))
        for name in names:
            withheld[name].add(path.relative_to(root).as_posix())
    return {name: sorted(places) for name, places in sorted(withheld.items())}


def as_text(withheld: Withheld) -> str:
    lines = ["These may hold credentials, and were withheld:"] if withheld else []
    for name, places in withheld.items():
        files = ", ".join(sorted({Path(place).name for place in places}))
        lines.append(printable(f"  {name}, in {files}"))
    return "\n".join(lines)
