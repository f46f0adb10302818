"""Settings, ranks, loading, logging and the one training loop. Knows no benchmark."""
