"""A plug-in that sleeps where it would compute, with faults planted behind the settings that tuning tries.

PLANTED names them, as in `wrong=channels_last slow=n3`.
"""

import os
import signal
import socket
import subprocess
import sys
import time

from torch import nn

import mlhpc

STEP_SECONDS = 0.01


class Planted(mlhpc.Benchmark):
    def _has(self, fault):
        settings, where = self.settings, dict(pair.split("=") for pair in os.environ.get("PLANTED", "").split())
        paths = {
            "channels_last": settings.channels_last is False,
            "workers": self.hardware.workers > 0,
            "compile": settings.compile,
            "split": self.batching.accumulation > 1,
            socket.gethostname(): True,
        }
        return paths.get(where.get(fault), False)

    def compile(self, model):
        pass

    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))

    def _total(self, model, batch):
        return (model(batch["x"]) - batch["y"]).square().sum()

    def loss(self, model, batch):
        if self._has("crash"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self._has("hang"):  # with a child that ignores its parent's death, and names the folder
            words = [sys.executable, "-S", "-c", "import time; time.sleep(600)", str(self.settings.out)]
            subprocess.run(words, start_new_session=True)
        speed = 10 if self._has("wrong") else 4 if self._has("fast") else 0.1 if self._has("slow") else 1
        time.sleep(STEP_SECONDS * len(batch["x"]) / speed)
        return mlhpc.Loss(self._total(model, batch) * (1.01 if self._has("wrong") else 1), len(batch["x"]))

    def score(self, model, batch):
        return mlhpc.Totals(self._total(model, batch), self._total(model, batch), len(batch["x"]))


def generate(random):
    return {"x": random.normal(size=4), "y": random.normal(size=1)}
