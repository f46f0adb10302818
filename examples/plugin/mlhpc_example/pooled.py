from torch import nn

import mlhpc


class Pooled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.convolution, self.head = nn.Conv3d(4, width, kernel_size=4, stride=4), nn.Linear(width, 4)
        self.hidden = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width)])  # hparams.l2 acts on these

    def forward(self, cubes):
        """Predict the four parameters from [batch, side, side, side, 4]."""
        features = self.convolution(cubes.movedim(4, 1) - 1).tanh().mean((2, 3, 4))
        for layer in self.hidden:
            features = features + layer(features).relu()
        return self.head(features)


class PooledCosmoFlow(mlhpc.find("cosmoflow").benchmark()):
    def model(self):
        return Pooled(self.settings.hparams.width)
