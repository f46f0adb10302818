"""The arguments and the handling of errors that the commands on results share."""

import argparse
import contextlib
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlhpc.errors import InputError
from mlhpc.rules import LATEST_RULES, RULE_SETS
from mlhpc.submission.reading.folders import PLACES
from mlhpc.utils.text import printable


@contextlib.contextmanager
def naming_files() -> Iterator[None]:
    """Report a file system's refusal, such as a missing permission, as bad input that names the file."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise InputError(f"{error.filename}: {error.strerror}; fix that, or give another path") from None


def mind_launches(paths: Sequence[Path], is_final: bool = False) -> None:
    """Collect the logs of lost launches, and warn about launches that have not ended.

    A command that `is_final` is refused while a launch is known to be running.
    """
    from mlhpc.launch import status
    from mlhpc.launch.modes import rehearsal

    for path in paths:
        if os.path.isfile(path / rehearsal.FILE):
            raise InputError(
                f"{path} holds a rehearsal, which has no logs; launch without --rehearse, and give its out"
            )
        status.recover(path)
    for folder, state in (found for path in paths for found in status.unfinished(path).items()):
        text = f"the launch in {folder} has not ended (it is {state}), so logs may be missing"
        remedy = f"`mlhpc status {shlex.quote(str(folder))} --watch` waits for it"
        if is_final and state == "running":  # in any other state, its job may have been cancelled unseen
            raise InputError(f"{text}; {remedy}")
        print(printable(f"warning: {text}; {remedy}"), file=sys.stderr)


def add_rules(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rules",
        metavar="SET",
        help=f"{', '.join(RULE_SETS)}; by default from launch.json or a parent named ..._v2.0, else {LATEST_RULES}",
    )


def add_metric(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metric", choices=list(PLACES), help="the metric, for a folder that does not state it")
