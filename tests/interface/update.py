"""Add what is new to the record: `python -m tests.interface.update`. It runs the manual, and removes nothing."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.interface import surface

if __name__ == "__main__":
    names = {*surface.NAMES.read_text().splitlines(), *surface.names()}
    surface.NAMES.write_text("".join(f"{name}\n" for name in sorted(names)))

    with tempfile.TemporaryDirectory() as folder:
        manual = [sys.executable, "-m", "pytest", "-n", "3", "-m", "manual"]
        subprocess.run(manual, env={**os.environ, "MLHPC_TEST_ANSWERS": folder}, check=True)
        answers = surface.answers(Path(folder))
    record = json.loads(surface.FIELDS.read_text())
    for kind in {kind for kind, _ in answers}:
        documents = [document for other, document in answers if other == kind]
        always = {path for path in surface.fields(documents[0]) if not any(surface.lacks(d, path) for d in documents)}
        record[kind] = sorted({*record.get(kind, []), *filter(surface.shown, always)})
    surface.FIELDS.write_text(json.dumps(record, indent=0, sort_keys=True) + "\n")
