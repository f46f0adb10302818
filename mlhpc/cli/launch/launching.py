"""What `mlhpc launch tts`, `throughput` and `sweep` share."""

import argparse
import contextlib
import sys
from pathlib import Path

from mlhpc.cli import options
from mlhpc.cli.launch.status import as_text
from mlhpc.cli.output import Output
from mlhpc.core.config import registry, schema
from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.launch import main, status
from mlhpc.launch.config.request import Request, all_settings, load
from mlhpc.launch.config.settings import Launch, Site
from mlhpc.launch.modes.base import Ending
from mlhpc.submission.findings import findings_text
from mlhpc.submission.scoring import tables
from mlhpc.utils.text import printable

REPORT_FILE = "report.html"


def read_request(args: argparse.Namespace, metric: str) -> Request:
    return load(registry.find(args.benchmark), metric, args.config, args.pairs, getattr(args, "multirun", False))


def add_settings(parser: argparse.ArgumentParser, metric: str) -> None:
    options.add_settings(parser, lambda args: all_settings(read_request(args, metric)))


def arguments(parser: argparse.ArgumentParser, metric: str) -> None:
    add_settings(parser, metric)
    parser.add_argument("--dry-run", action="store_true", help="only check, and print the batch script or command")
    parser.add_argument(
        "--rehearse", action="store_true", help="run a few unscored steps, and give the memory, transport and wall time"
    )
    keys = [("site", "local (the default), mpi, slurm, a shipped example, or a file")]
    for name, section in (("launch", Launch), ("site", Site)):
        keys += [(key, field.metadata["text"]) for key, _, field in schema.walk(section, f"{name}.") if field.metadata]
    listing = "\n".join(f"  {key:<24}{text}" for key, text in keys)
    parser.epilog = f"settings, beside those of `mlhpc list BENCH`:\n{listing}\n\n{parser.epilog}"


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal is no reason to end the runs
        print(printable(text), file=sys.stderr, flush=True)


def _report(out: Path) -> None:
    """Write the report. The results are safe by now, so a failure here is only a warning."""
    try:
        from mlhpc.report.results import write

        write([out], out / REPORT_FILE)
    except Exception as error:
        say(f"warning: there is no {REPORT_FILE} ({type(error).__name__}: {error}); `mlhpc report` tries again")
    else:
        say(f"the report is {out / REPORT_FILE}")


def _print_ending(ending: Ending, output: Output) -> None:
    if ending.jobs:
        document = {
            "format": versions.ANSWER.version,
            "out": str(ending.out),
            "state": "submitted",
            "jobs": ending.jobs,
        }
        output.answer(document, f"submitted job {', '.join(ending.jobs)}; `mlhpc status` follows it in {ending.out}")
        return
    state, results = status.read(ending.out), ending.results
    if not results:
        output.answer(state, as_text(state))
        return
    findings = findings_text((found for result in results for found in result.findings), remedies=False)
    check = "no errors" if all(result.passed for result in results) else "errors; `mlhpc check` says how to fix them"
    parts = [as_text(state, with_score=False), "\n".join(findings), tables.scores_text(results)]
    text = "\n\n".join(filter(None, [*parts, f"The check found {check}."]))
    output.answer({**state, **tables.document(results)}, text)


def run(args: argparse.Namespace, output: Output, metric: str) -> int:
    mode = main.choose(read_request(args, metric), metric, args.rehearse, say)
    if args.dry_run:
        preview, encoding = main.preview(mode), sys.stdout.encoding or "utf-8"
        text = preview["script"].rstrip("\n")
        if not output.wants_json and text.encode(encoding, "replace").decode(encoding) != text:
            raise InputError(f"the script has characters that {encoding} lacks; set PYTHONIOENCODING=utf-8")
        output.answer(preview, text)
        return 0
    ending = main.launch(mode)
    _print_ending(ending, output)
    if ending.wants_report:
        _report(ending.out)
    return 0 if ending.ok else 1
