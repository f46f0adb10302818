"""AlphaFold 2's network. Parameters have the reference's names, and are declared in the order of its optimiser.

"Alg. n" is in the supplement to Jumper and others (Nature 596, 2021). Shapes are given in B samples, N residues,
S alignment rows and T templates. Padding has no effect on real cells, and what padded cells hold means nothing.
"""
