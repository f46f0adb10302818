"""The `mlhpc` command. Each subcommand is a module, imported only when it is the one asked for."""

import argparse
import importlib
import itertools
import os
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType

from mlhpc import __version__
from mlhpc.cli.output import Output
from mlhpc.errors import InputError, MlhpcError, suggest
from mlhpc.utils import signals

# Name: (module in mlhpc.cli, summary). A module has EXAMPLE, arguments(parser) and run(args, output) -> exit status.
COMMANDS = {
    "list": ("listing", "show the benchmarks, their targets, presets and settings"),
    "train": ("train", "train one model; under torchrun, mpiexec or srun, one rank of it"),
    "evaluate": ("evaluate", "measure a checkpoint on the validation data"),
    "predict": ("predict", "write a trained model's predictions, with pictures"),
    "translate": ("translate", "turn a command line of the reference, or a log, into a config file"),
    "data download": ("data.download", "fetch and unpack a data set, or print the Globus command for it"),
    "data generate": ("data.generate", "write a synthetic data set of any size in the official format"),
    "data verify": ("data.verify", "check a data set, and list every bad file"),
    "data convert": ("data.convert", "turn raw data into the official format, or official data into the packed format"),
    "data stage": ("data.stage", "copy each node's share of the data to its own disk, or remove the copies"),
    "launch tts": ("launch.tts", "make the runs of a time-to-solution result, and score them"),
    "launch throughput": ("launch.throughput", "train many instances at once, and score them"),
    "launch sweep": ("launch.sweep", "compare hyperparameters, or the time to solution at several sizes"),
    "launch run": ("launch.run", "train one model on a site's nodes, with no campaign and no score"),
    "status": ("launch.status", "show how a run or a launch is going"),
    "score": ("results.score", "compute the time to solution or the throughput from anyone's logs"),
    "check": ("results.check", "say whether a result would be accepted, and what to fix"),
    "prune": ("results.prune", "choose the throughput runs to score"),
    "system": ("results.system", "write this machine's system description"),
    "package": ("results.package", "build a submission tree and check it"),
    "report": ("results.report", "write one page on results, or on several side by side"),
    "leaderboard": ("results.leaderboard", "write a static site that ranks results and research bundles"),
    "doctor": ("diagnose.doctor", "check this machine, or every node of a job, before a big run"),
    "bench": ("diagnose.bench", "time a fixed amount of training, compare it with last time, or tune the settings"),
    "assess": ("diagnose.assess", "find out why training is slow, in five topics"),
    "feed": ("diagnose.feed", "find how many accelerators the storage can keep busy"),
}
_HYDRA_FILE_FLAGS = {"--config-name", "-cn", "--config-path", "-cp", "--config-dir", "-cd"}


def _overview(names: Sequence[str]) -> str:
    rows = "\n".join(f"  {name:<19}{COMMANDS[name][1]}" for name in names)
    return (
        f"usage: mlhpc COMMAND [--help] [--json] ...\n\ncommands:\n{rows}\n\n"
        "example:\n  mlhpc train cosmoflow\n\n"
        "exit status: 0 done, 1 a check failed, 2 bad input, 3 failure while running, 128+N stopped by signal N"
    )


def load(name: str) -> tuple[ModuleType, argparse.ArgumentParser]:
    module_name, summary = COMMANDS[name]
    module = importlib.import_module(f"mlhpc.cli.{module_name}")
    parser = argparse.ArgumentParser(
        prog=f"mlhpc {name}",
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"example:\n  {module.EXAMPLE}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON document; all else goes to standard error")
    return module, parser


def _without_hydra_extras(words: list[str]) -> list[str]:
    """Read Hydra's `--cfg job --resolve` as `--cfg`."""
    words = ["--cfg" if word == "--cfg=job" else word for word in words]
    if "--cfg" not in words:
        return words
    pairs = itertools.pairwise(["", *words])
    return [word for before, word in pairs if word != "--resolve" and (before, word) != ("--cfg", "job")]


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Parse a command's words. If its parser has a default for `foreign`, the words after `--` go there untouched."""
    if parser.get_default("foreign") is not None and "--" in words:
        parser.set_defaults(foreign=words[words.index("--") + 1 :])
        words = words[: words.index("--")]
    args, unknown = parser.parse_known_intermixed_args(_without_hydra_extras(words))
    if unknown:
        hint = "; settings are written KEY=VALUE, without dashes" if hasattr(args, "pairs") else ""
        hint = "; put the reference's arguments after --" if hasattr(args, "foreign") else hint
        if not _HYDRA_FILE_FLAGS.isdisjoint(word.partition("=")[0] for word in unknown):
            hint = "; name a file with --config FILE"
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    return args


def _dispatch(words: list[str], output: Output) -> int:
    if words == ["--version"]:
        output.text(f"mlhpc {__version__}")
        return 0
    family = [name for name in COMMANDS if words and name.startswith(f"{words[0]} ")]
    depth = 2 if family else 1
    name, rest = " ".join(words[:depth]), words[depth:]
    if name not in COMMANDS:
        choices = family or list(COMMANDS)
        if words[depth - 1 : depth] in (["-h"], ["--help"], ["help"]):
            output.text(_overview(choices))
            return 0
        if len(words) < depth:
            raise InputError(f"name a command\n\n{_overview(choices)}")
        if misplaced := [choice for choice in family if choice.partition(" ")[2] in rest]:
            raise InputError(f"the benchmark comes after the command, as in `mlhpc {misplaced[0]} {words[1]}`")
        raise InputError(f"unknown command {name!r}; {suggest(name, choices)}")

    if name == "train" and not {"-m", "--multirun"}.isdisjoint(rest):
        name = "launch sweep"
    module, parser = load(name)
    args = _parse(parser, rest)
    with output.reserved(args.json):
        return (getattr(args, "instead", None) or module.run)(args, output)


def main(argv: Sequence[str] | None = None) -> int:
    # Before torch is imported: its warnings about a lost peer would bury our one line on the cause.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    output = Output()
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv), output)
    except MlhpcError as error:
        output.error(str(error))
        return error.exit_status
    except KeyboardInterrupt as interrupt:
        failure = signals.as_failure(interrupt)
        output.error(str(failure))
        return failure.exit_status
    except OSError as error:
        output.error(str(error))
        return MlhpcError.exit_status
    except Exception as error:  # Python's own status, 1, would read as a verdict
        traceback.print_exc()
        output.error(f"{type(error).__name__}: {error}")
        return MlhpcError.exit_status
