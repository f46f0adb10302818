# BASE is any image with Python 3.10 or later and pip. A PyTorch that it brings, for CUDA or ROCm, is kept.
ARG BASE=python:3.12-slim
FROM ${BASE}

# For a base without PyTorch: the requirement, and any options of pip that select its build.
ARG TORCH="torch>=2.4"
# "[mpi]" adds mpi4py, for a base with an MPI library.
ARG EXTRAS=""

# Triton and torch.compile need a compiler, and NCCL needs the verbs libraries to use InfiniBand.
# A base that has them keeps its own.
# hadolint ignore=DL3008,SC2086
RUN packages="" \
    && { command -v g++ >/dev/null || packages="g++"; } \
    && { python3 -c "import ctypes; ctypes.CDLL('libibverbs.so.1')" 2>/dev/null \
         || packages="${packages} libibverbs1 ibverbs-providers"; } \
    && if [ -n "${packages}" ] && command -v apt-get >/dev/null; then \
         apt-get update && apt-get install -y --no-install-recommends ${packages} && rm -rf /var/lib/apt/lists/*; \
       fi

WORKDIR /opt/mlhpc
COPY . .
# The package goes into the base's own environment: a new one would not see a PyTorch that is itself in one.
# Versions come from pyproject.toml, and TORCH may be several words.
# hadolint ignore=DL3013,SC2086
RUN export PIP_BREAK_SYSTEM_PACKAGES=1 \
    && { python3 -c "import torch" 2>/dev/null || python3 -m pip install --no-cache-dir ${TORCH}; } \
    && python3 -m pip install --no-cache-dir ".${EXTRAS}" \
    && rm -rf build ./*.egg-info

# Enroot and Pyxis show a container no NVIDIA GPU without these. "void" is for machines that have none.
ARG NVIDIA_GPUS=all
ENV NVIDIA_VISIBLE_DEVICES=${NVIDIA_GPUS} NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Apptainer mounts the user's home, whose packages must not replace the image's.
ENV PYTHONNOUSERSITE=1
WORKDIR /workspace
CMD ["mlhpc", "--help"]
