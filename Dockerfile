# docker build --target node -t REGISTRY/baton-node:0.1.0 .
# docker build --target router -t REGISTRY/baton-router:0.1.0 .

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --create-home baton && pip install 'pip>=25.1'
ENTRYPOINT ["baton"]

# Triton compiles a launcher when it first runs, so nodes keep the compiler.
FROM base AS compiler
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

FROM compiler AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM base AS router
RUN --mount=source=pyproject.toml,target=/source/pyproject.toml \
    pip install --group /source/pyproject.toml:router --group /source/pyproject.toml:otel
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
CMD ["router", "--host", "0.0.0.0"]

FROM compiler AS node
# PyPI's torch brings CUDA. For CPUs only, give https://download.pytorch.org/whl/cpu.
ARG TORCH_INDEX=https://pypi.org/simple
# Add ray for ranks that span hosts, and nixl for RDMA.
ARG EXTRAS=triton,otel
COPY constraints.txt /
RUN pip install --index-url "$TORCH_INDEX" --constraint /constraints.txt torch
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --constraint /constraints.txt "$(echo /wheel/*.whl)${EXTRAS:+[$EXTRAS]}"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
CMD ["serve", "--host", "0.0.0.0"]
