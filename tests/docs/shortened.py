"""`mlhpc` as the manual's pages get it under test: on less work, and leaving each JSON answer in a folder."""

import json
import os
import sys
import uuid
from pathlib import Path

from mlhpc.cli.main import main
from mlhpc.cli.output import Output

TRAINING = ("train", "launch", "assess", "bench")
SHORTER = {"data.generate.train": 8, "data.generate.validation": 4, "precision": "fp32", "warmup_batches": 0}


def shortened(words):
    if words[0] not in TRAINING or "resume=true" in words:
        return words
    given = {word.partition("=")[0] for word in words}
    added = {**SHORTER, "max_epochs": 2, **json.loads(os.environ["PAGE_SETTINGS"])}
    if words[0] == "bench":
        added |= {"data.generate.side": 16, "hparams.n_conv_layers": 2, "bench.steps": 2}
    if (words[0] == "launch" or "--tune" in words) and "--dry-run" not in words:
        added |= json.loads(os.environ["FORKED_RANKS"])
    return [*words, *(f"{key}={value}" for key, value in added.items() if key not in given)]


def answer(self, document, text, original=Output.answer):
    words = sys.argv[1:]
    command = words[: 2 if words[0] in ("data", "launch") else 1]
    modes = ("--dry-run", "--rehearse", "--template", "--metadata", "--from-log", "--clean", "--watch", "--apply")
    kind = " ".join([*command, *(mode for mode in modes if mode in words)])
    kind += " BENCH" * (command == ["list"] and len(words) > 1)
    kind += " --cfg" * ("--cfg" in words)
    kind += " RUN" * (command == ["status"] and Path(words[1], "mllog.txt").exists())
    Path(os.environ["ANSWERS"], f"answer-{uuid.uuid4()}.json").write_text(json.dumps([kind, document]))
    original(self, document, text)


if __name__ == "__main__":
    Output.answer = answer
    sys.exit(main(shortened(sys.argv[1:])))
