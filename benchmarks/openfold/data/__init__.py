"""OpenFold's data: the official processed files, the features made from them, and a generator."""
