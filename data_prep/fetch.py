"""One file over HTTP or HTTPS, resumed where it broke off."""

import contextlib
import hashlib
import http.client
import re
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from mlhpc import __version__
from mlhpc.errors import InputError, RunError
from mlhpc.utils.progress import Progress
from mlhpc.utils.text import byte_size

_SILENCE_SECONDS = 60
_ATTEMPTS = 5  # attempts in a row without progress
_PASSING = (408, 425, 429, 500, 502, 503, 504)
_BROKEN = (OSError, http.client.HTTPException)
_BLOCK = 2**20


class _Interrupted(Exception):
    """The transfer broke off in a way that is worth another attempt."""


def _request(url: str, method: str = "GET", **headers: str) -> Any:
    headers = {
        name.replace("_", "-"): value for name, value in {"User_Agent": f"mlhpc/{__version__}", **headers}.items()
    }
    return urllib.request.urlopen(urllib.request.Request(url, headers=headers, method=method), timeout=_SILENCE_SECONDS)


def _length(response: Any) -> int | None:
    stated = response.headers.get("Content-Length", "")
    return int(stated) if stated.isdecimal() else None


def stated_size(url: str) -> int | None:
    with contextlib.suppress(*_BROKEN), _request(url, "HEAD") as response:
        return _length(response)
    return None


def _continue(url: str, partial: Path, progress: Progress) -> None:
    version = partial.with_name(f"{partial.name}.version")  # of the server's file, so that two are never spliced
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Range": f"bytes={have}-"} if have else {}
    if have and version.exists() and (known := version.read_text()):
        headers["If_Range"] = known
    try:
        response = _request(url, **headers)
    except urllib.error.HTTPError as error:
        if error.code == 416:
            if error.headers.get("Content-Range") == f"bytes */{have}":
                return
            partial.unlink(missing_ok=True)
        elif error.code not in _PASSING:
            raise RunError(
                f"{url}: the server answered {error.code} {error.reason}; check the address, which --base-url sets"
            ) from None
        raise _Interrupted(f"the server answered {error.code} {error.reason}") from None
    except _BROKEN as error:
        raise _Interrupted(str(getattr(error, "reason", error))) from None

    with response, partial.open("ab") as stream:
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if response.status != 206:
            have, total = stream.truncate(0), _length(response)
            tag = response.headers.get("ETag", "W/")
            version.write_text(response.headers.get("Last-Modified", "") if tag.startswith("W/") else tag)
        elif span and int(span[1]) <= have:
            have, total = stream.truncate(int(span[1])), int(span[2])
        else:
            stream.truncate(0)
            raise _Interrupted("the server sent another part than was asked for")
        while True:
            try:
                block = response.read1(_BLOCK)
            except _BROKEN as error:
                raise _Interrupted(str(error) or type(error).__name__) from None
            if not block:
                break
            have += stream.write(block)
            progress.count(url.rpartition("/")[2], have // 10**6, (total or have) // 10**6, "MB")
    if total is not None and have != total:
        raise _Interrupted(f"the connection closed after {byte_size(have)} of {byte_size(total)}")


def fetch(url: str, partial: Path, progress: Progress) -> None:
    """Download what the file `partial` still lacks."""
    failures = furthest = 0
    while True:
        try:
            return _continue(url, partial, progress)
        except _Interrupted as trouble:
            have = partial.stat().st_size if partial.exists() else 0
            failures, furthest = 1 if have > furthest else failures + 1, max(have, furthest)
            if failures == _ATTEMPTS:
                raise RunError(f"cannot fetch {url}: {trouble}; run the same command again to continue") from None
            progress.say(f"{url}: {trouble}; trying again")
            time.sleep(0.25 * 2**failures)
        finally:
            progress.close()


def check_md5(path: Path, wanted: str, url: str) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as stream:
        while block := stream.read(_BLOCK):
            digest.update(block)
    if digest.hexdigest() != wanted:
        path.unlink()
        raise InputError(
            f"{url} has the MD5 {digest.hexdigest()}, not the published {wanted}; the download was discarded, so run "
            "the command again, or add --no-checksum if your mirror holds other files on purpose"
        )
