"""A static site that ranks results and research bundles."""
