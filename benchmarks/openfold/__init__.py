"""OpenFold: the initial training of AlphaFold 2, which predicts the atoms of a protein chain."""
