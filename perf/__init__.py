"""Speed measurements, each beside its plain baseline or peer. Not installed."""
