"""How many accelerators the storage can keep busy."""
