"""`python -m mlhpc`, for launchers such as torchrun that start a module."""

import sys

from mlhpc.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
