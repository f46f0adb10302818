# BASE is any image with Python 3.10 or later and pip. A PyTorch that it brings, for CUDA or ROCm, is kept.
ARG BASE=python:3.12-slim
FROM ${BASE}

# For a base without PyTorch: the requirement, and any options of pip that select its build.
ARG TORCH="torch>=2.4"
# "[mpi]" adds mpi4py, for a base with an MPI library.
ARG EXTRAS=""

WORKDIR /opt/mlhpc
COPY . .
# The package goes into the base's own environment: a new one would not see a PyTorch that is itself in one.
# Versions come from pyproject.toml, and TORCH may be several words.
# hadolint ignore=DL3013,SC2086
RUN export PIP_BREAK_SYSTEM_PACKAGES=1 \
    && { python3 -c "import torch" 2>/dev/null || python3 -m pip install --no-cache-dir ${TORCH}; } \
    && python3 -m pip install --no-cache-dir ".${EXTRAS}" \
    && rm -rf build ./*.egg-info

# Apptainer mounts the user's home, whose packages must not replace the image's.
ENV PYTHONNOUSERSITE=1
WORKDIR /workspace
CMD ["mlhpc", "--help"]
