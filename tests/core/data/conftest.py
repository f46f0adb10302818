from tests.support.data import generated_roots, official  # noqa: F401
