"""`mlhpc data download`."""

import argparse
import shlex
from pathlib import Path

from mlhpc.cli import options
from mlhpc.cli.output import Output
from mlhpc.core.config import registry
from mlhpc.data_prep import download
from mlhpc.errors import InputError

EXAMPLE = "mlhpc data download cosmoflow /data/cosmoflow --set small"


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_benchmark(parser)
    parser.add_argument("dir", metavar="DIR", type=Path, help="an empty folder, or that of an unfinished download")
    originals = [description for description in registry.survey()[0] if not description.base]
    known = [f"{owner.name} {item.name} ({item.summary})" for owner in originals for item in owner.downloads]
    parser.add_argument("--set", metavar="NAME", default="official", help=f"by default official: {'; '.join(known)}")
    parser.add_argument("--base-url", metavar="URL", help="a mirror that has the archives under their own names")
    parser.add_argument(
        "--no-checksum", action="store_true", help="accept an archive whose MD5 is not the published one"
    )
    parser.add_argument("--globus", action="store_true", help="print the Globus command even if HTTPS is offered")
    parser.add_argument("--endpoint", metavar="ID", help="your Globus collection; by default this machine's own")


def run(args: argparse.Namespace, output: Output) -> int:
    description = registry.find(args.benchmark)
    name, root = description.base or description.name, args.dir.absolute()
    data_set, quoted = download.find_set(description, args.set), shlex.quote(str(root))
    verify = f"mlhpc data verify {name} {quoted}"
    if args.globus or args.endpoint or data_set.base_url is None:
        if data_set.globus is None:
            raise InputError(f"the {args.set} set of {name} is served over HTTPS only; leave the Globus options out")
        command = download.globus_command(data_set, root, args.endpoint)
        then = f"mlhpc data download {name} {quoted}" if data_set.archives else verify
        text = f"Nothing was downloaded. To fetch {data_set.summary} by Globus, run:\n\nglobus login\n{command}"
        text += f"\n\nthen: {then}"
        output.answer({"benchmark": name, "set": args.set, "downloaded": False, "globus_command": command}, text)
        return 0
    summary = download.download(name, data_set, root, args.base_url, not args.no_checksum)
    then = f"mlhpc data convert {name} {quoted} DST" if data_set.raw else verify
    output.answer(summary, f"{root} {'now' if summary['downloaded'] else 'already'} holds the data\nnext: {then}")
    return 0
