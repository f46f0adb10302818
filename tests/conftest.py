import os

from hypothesis import settings

# Tests run side by side and start ranks of their own. OpenMP's threads spin, and crawl once they outnumber the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The tests start hundreds of small processes, and compiling mlhpc would be most of each.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
