"""Recognising credentials in free text, such as code and error messages, by their form or by their name."""

import re
from collections.abc import Callable

WITHHELD = "WITHHELD"
SECRET_NAME = re.compile(
    r"(?i)token(?!iz)|secret|passw|credential|cookie|webhook|(api|access|auth|session|private|licen[cs]e).?key"
    r"|[_.-](keys?|pass|passphrase|pwd?|auth|authori[sz]ation|creds?|licen[cs]e|jwt|pat)\b"
)

_NAME = r"(?i:token|secret|passw(?:or)?d|passphrase|(?:api|access|secret|private|auth|licen[cs]e)[_-]?key|_pass|_pwd)"
_NOT_A_REFERENCE = r"(?![$<{\[%/~]|-\w)"  # to a variable, a placeholder, a file or the next option
_BARE = rf"{_NOT_A_REFERENCE}(?P<secret>[\w+/=.~@!#%^*:-]{{6,}})(?![^\s\"',;&|`\\])"
_QUOTED = rf"(?P<quote>[\"']){_NOT_A_REFERENCE}(?P<secret>[^\s\"']{{6,}})(?P=quote)"
_ISSUED = (
    r"gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}|hf_[A-Za-z0-9]{30,}|nvapi-[\w-]{20,}|sk-[\w-]{32,}"
    r"|xox[abprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,}|pypi-[\w-]{50,}"
)
_FORMS = [
    ("a password in a URL", r"://[^\s/:@\"']{0,200}:(?![0-9]+/|[${])(?P<secret>[^\s\"'<>]{1,500})@(?!sha256:)"),
    ("a token in a URL", r"https?://(?![${])(?P<secret>[^\s/:@\"']{12,500})@"),
    ("a token in a URL", r"(?i)[?&][\w-]{0,40}(?:token|key|sig|signature|secret|password)=(?P<secret>\w[\w%.~+/=-]+)"),
    ("a webhook", r"hooks\.slack\.com/services/(?P<secret>[\w/]+)"),
    ("an authorisation header", rf"(?:Bearer|(?i:authorization:\s{{0,9}}(?:basic|token))) {_BARE}"),
    ("an access token", rf"(?<![\w-])(?P<secret>{_ISSUED})"),
    ("a private key", r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,9}-----(?P<secret>[\w\s+/=:,\\]+)"),
    ("a password or a token", rf"{_NAME}(?:\", \"value)?[\"'\]]{{0,2}}(?:: str)? ?[:=] ?{_QUOTED}"),
    ("a password or a token", rf"(?:--[\w-]{{0,30}}{_NAME}[ =]|wandb login (?:--\w+ )?)[\"']?{_BARE}"),
    ("a key", r"(?<!, \")(?i:key)[\"'\]]{0,2} ?[:=] ?[\"']?(?=[A-Za-z-]{0,99}[0-9])(?P<secret>[A-Za-z0-9-]{12,})\b"),
]
# In Python, what follows the name without quotes is an expression.
_UNQUOTED = ("a password or a token", rf"{_NAME}(?:=|: +| = (?=\S+\s*$)){_BARE}")
# Every form holds one of these. Looking for them first makes the pass over a long log much quicker.
_SIGNS = (
    *("://", "key", "token", "secret", "pass", "_pwd", "sig=", "signature=", "bearer", "authorization", "wandb login"),
    *("hooks.slack", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "hf_", "nvapi-", "sk-", "xox"),
    *("akia", "asia", "eyj", "pypi-"),
)


def redact(text: str, is_python: bool = False, found: Callable[[str, str], object] | None = None) -> str:
    """Replace whatever looks like a credential. `found` is told the kind and the text of each."""
    folded = text.replace(', "key": ', "").lower()  # without the field that every MLLOG record has
    if not any(sign in folded for sign in _SIGNS):
        return text
    for kind, pattern in _FORMS if is_python else [*_FORMS, _UNQUOTED]:
        parts, done = [], 0
        for match in re.finditer(pattern, text, re.MULTILINE):
            if found and match["secret"] != WITHHELD:
                found(kind, match["secret"])
            parts += [text[done : match.start("secret")], WITHHELD]
            done = match.end("secret")
        text = "".join([*parts, text[done:]])
    return text
