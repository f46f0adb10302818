"""CosmoFlow: regression of cosmological parameters from dark-matter histograms."""
