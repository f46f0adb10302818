"""Asks other programs, any of which may be absent, broken or slow."""

import os
import subprocess

_TIMEOUT_SECONDS = 20


def output_of(*command: str) -> bytes | None:
    """Return what the program prints, or None if it fails or takes too long."""
    try:
        return subprocess.run(
            command,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            env={**os.environ, "LC_ALL": "C"},
            timeout=_TIMEOUT_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def lines_of(*command: str) -> list[str]:
    text = (output_of(*command) or b"").decode(errors="replace")
    return [line.strip() for line in text.splitlines() if line.strip()]
