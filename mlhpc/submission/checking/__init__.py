"""Whether MLCommons would accept a result."""
