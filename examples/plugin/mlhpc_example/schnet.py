from torch_geometric.nn import SchNet

import mlhpc


class PeriodicSchNet(SchNet):
    def forward(self, batch):
        """Return each frame's energy. SchNet's own edges would not cross the cell's boundary, so use the batch's."""
        lengths, atoms = batch.edge_vectors.norm(dim=1), self.embedding(batch.atomic_numbers)
        expanded = self.distance_expansion(lengths)
        for interaction in self.interactions:
            atoms = atoms + interaction(atoms, batch.edge_index, lengths, expanded)
        return self.readout(self.lin2(self.act(self.lin1(atoms))), batch.batch, dim=0)


class SchNetCatalyst(mlhpc.find("oc20").benchmark()):
    pyg_batches = True

    def model(self):
        hparams = self.settings.hparams
        return PeriodicSchNet(hparams.width, hparams.width, num_interactions=3, cutoff=hparams.cutoff)
