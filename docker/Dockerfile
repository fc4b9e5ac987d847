# The image in which a target's tests run. gpumatrix builds it from the `image` key of matrix.yaml, and supplies
# the arguments, environment/ and run.sh. The project is mounted later, so editing a test rebuilds nothing.
#
# Everything above the architecture flags is the same for all targets, which therefore share those layers.
# It needs no BuildKit, and any base with apt will do.

ARG BASE_IMAGE=nvidia/cuda:13.0.3-runtime-ubuntu24.04
FROM ${BASE_IMAGE}
USER root
ARG DEBIAN_FRONTEND=noninteractive
# `build --refresh` gives it a new value, so that no step is taken from an earlier build.
ARG GPUMATRIX_REFRESH=""

# A Python that the base installed for itself (conda, a virtual environment) is used as it is. The distribution's
# refuses pip, so it gets a virtual environment that still sees its packages.
RUN set -eu; \
    python=$(command -v python3 || command -v python || true); \
    if [ -n "$python" ] && [ "$("$python" -c 'import sys; print(sys.prefix)')" != /usr ]; then \
        "$python" -m pip --version || "$python" -m ensurepip; \
    else \
        if [ -z "$python" ] || ! "$python" -c 'import ensurepip' 2>/dev/null; then \
            packages="ca-certificates python3 python3-venv"; \
            [ -z "$python" ] || packages=$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])'); \
            apt-get update; \
            apt-get install --yes --no-install-recommends $packages; \
            rm -rf /var/lib/apt/lists/*; \
        fi; \
        "${python:-python3}" -m venv --system-site-packages /usr/local/lib/gpumatrix; \
    fi
ENV PATH=/usr/local/lib/gpumatrix/bin:${PATH}

# Another version than the base's is taken from the image if it is there, and else downloaded by uv.
ARG PYTHON_VERSION=""
RUN set -eu; \
    python=$(command -v python3 || command -v python); \
    present=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])'); \
    if [ "${PYTHON_VERSION:-$present}" != "$present" ]; then \
        "$python" -m pip install --no-cache-dir --target /tmp/uv uv; \
        export UV_PYTHON_INSTALL_DIR=/opt/python UV_NO_CACHE=1; \
        /tmp/uv/bin/uv python find --system "$PYTHON_VERSION" || /tmp/uv/bin/uv python install "$PYTHON_VERSION"; \
        python=$(/tmp/uv/bin/uv python find --system "$PYTHON_VERSION"); \
        "$(realpath "$python")" -m venv --clear /usr/local/lib/gpumatrix; \
        rm -rf /tmp/uv; \
    fi

ARG APT_PACKAGES=""
RUN set -euf; \
    if [ -n "$APT_PACKAGES" ]; then \
        apt-get update; \
        apt-get install --yes --no-install-recommends $APT_PACKAGES; \
        set +f; \
        rm -rf /var/lib/apt/lists/*; \
    fi

# The lock, the requirements and pytest. A lock gets an environment of its own, in env/.
# The output is one stream, since the engine does not keep two in order and the last error is the one to quote.
COPY environment /usr/local/share/gpumatrix
RUN set -eu; \
    python=$(command -v python3 || command -v python); \
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 9) and "error: the base needs Python 3.9 or newer")'; \
    cd /usr/local/share/gpumatrix; \
    export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PIP_BREAK_SYSTEM_PACKAGES=1; \
    export PYTHONUTF8=1 PYTHONUNBUFFERED=1 XDG_CACHE_HOME=/tmp/gpumatrix-cache UV_PYTHON_INSTALL_DIR=/opt/python; \
    "$python" -m inside.install_environment 2>&1; \
    rm -rf /tmp/gpumatrix-cache
ENV PATH=/usr/local/share/gpumatrix/env/bin:${PATH}

ARG GPUMATRIX_TORCH_CUDA_ARCH_LIST=""
ARG GPUMATRIX_CUDAARCHS=""
ENV TORCH_CUDA_ARCH_LIST=${GPUMATRIX_TORCH_CUDA_ARCH_LIST} CUDAARCHS=${GPUMATRIX_CUDAARCHS}

COPY run.sh /usr/local/share/gpumatrix/run.sh
RUN PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore \
    /usr/local/share/gpumatrix/installing bash /usr/local/share/gpumatrix/run.sh
