from torch import nn

import mlhpc


class Pendulum(mlhpc.Benchmark):
    def model(self):
        (inputs,), width = self.facts["shapes"]["angles"], self.settings.hparams.width
        return nn.Sequential(
            nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2)
        )

    def predict(self, model, batch):
        return {"parameters": model(batch["angles"])}

    def loss(self, model, batch):
        errors = model(batch["angles"]) - batch["truth"]
        return mlhpc.Loss(errors.square().mean(1).sum(), len(errors))

    def score(self, model, batch):
        errors = model(batch["angles"]) - batch["truth"]
        return mlhpc.Totals(errors.square().mean(1).sum(), errors.abs().mean(1).sum(), len(errors))
