"""`mlhpc data download`."""

import argparse
import shlex
import sys
from pathlib import Path

from mlhpc.cli import options
from mlhpc.cli.output import Output
from mlhpc.core.config import registry
from mlhpc.core.config.published import Download
from mlhpc.data_prep import download
from mlhpc.errors import InputError

EXAMPLE = "mlhpc data download cosmoflow /data/cosmoflow --set small"


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_benchmark(parser)
    parser.add_argument("dir", metavar="DIR", type=Path, help="an empty folder, or that of an unfinished download")
    originals = [description for description in registry.survey()[0] if not description.base]
    known = [f"{owner.name} {item.name} ({item.summary})" for owner in originals for item in owner.downloads]
    parser.add_argument("--set", metavar="NAME", help=f"by default official: {'; '.join(known)}")
    parser.add_argument("--base-url", metavar="URL", help="a mirror that has the archives under their own names")
    parser.add_argument(
        "--no-checksum", action="store_true", help="accept an archive whose MD5 is not the published one"
    )
    parser.add_argument("--globus", action="store_true", help="print the Globus command even if HTTPS is offered")
    parser.add_argument("--endpoint", metavar="ID", help="your Globus collection; by default this machine's own")


def _by_globus(name: str, data_set: Download, root: Path, endpoint: str | None, output: Output) -> None:
    if data_set.globus is None:
        raise InputError(f"the {data_set.name} set of {name} is served over HTTPS only; leave the Globus options out")
    command = download.globus_command(data_set, root, endpoint)
    step, folder = ("download", root) if data_set.archives else ("verify", root / data_set.inner_folder)
    parts = [f"Nothing was downloaded. To fetch {data_set.summary} by Globus, run:", f"globus login\n{command}"]
    if data_set.page:
        parts.append(f"or fetch the files from {data_set.page} and unpack any archive there")
    parts.append(f"then: mlhpc data {step} {name} {shlex.quote(str(folder))}")
    document = {"benchmark": name, "set": data_set.name, "downloaded": False, "globus_command": command}
    output.answer(document, "\n\n".join(parts))


def run(args: argparse.Namespace, output: Output) -> int:
    description = registry.find(args.benchmark)
    name, root = description.base or description.name, args.dir.absolute()
    data_set, quoted = download.find_set(description, args.set or "official"), shlex.quote(str(root))
    wants_globus = args.globus or args.endpoint
    if args.set is None and (preferred := description.downloads[0]) is not data_set:
        if wants_globus and data_set.globus is None:
            data_set = preferred
        else:
            offer = f"`mlhpc data download {name} {quoted} --set {preferred.name}` gives {preferred.summary}"
            print(f"{offer} ({preferred.page})\nnow fetching {data_set.summary}", file=sys.stderr)
    if wants_globus or data_set.base_url is None:
        _by_globus(name, data_set, root, args.endpoint, output)
        return 0
    summary = download.download(name, data_set, root, args.base_url, not args.no_checksum)
    then = f"convert {name} {quoted} DST" if data_set.raw else f"verify {name} {quoted}"
    state = "now" if summary["downloaded"] else "already"
    output.answer(summary, f"{root} {state} holds the data\nnext: mlhpc data {then}")
    return 0
