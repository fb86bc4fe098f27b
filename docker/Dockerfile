# From the repository root:
#   docker build -f docker/Dockerfile -t sigmaserve:cpu .
#   docker build -f docker/Dockerfile -t sigmaserve:cuda --target cuda .

# A Debian image with Python 3.11 or newer. It needs no CUDA toolkit: torch's wheels include the CUDA libraries.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS base
# Debian removes superseded package versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --uid 10001 --user-group --no-log-init --home-dir /data sigmaserve \
    && install -d -o sigmaserve -g sigmaserve /data
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/data \
    HF_HOME=/data/huggingface \
    HF_HUB_DISABLE_PROGRESS_BARS=1 \
    SIGMASERVE_CACHE_DIR=/data/cache \
    SIGMASERVE_HOST=0.0.0.0 \
    SIGMASERVE_PORT=8000
WORKDIR /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m --retries=6 \
    CMD ["python", "-I", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['SIGMASERVE_PORT'])); c.request('GET', '/health/ready'); sys.exit(c.getresponse().status != 200)"]
# PID 1 ignores signals that it has no handler for, and the server installs its handlers only after its imports.
ENTRYPOINT ["tini", "--", "sigmaserve"]
CMD ["serve"]

FROM base AS project
WORKDIR /project
COPY . .
# Dependencies go into a separate file, so that their layer stays cached until they change.
RUN pip wheel --no-cache-dir --no-deps --wheel-dir dist . \
    && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt

FROM base AS cuda
# Triton compiles a C launcher for each kernel at run time.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=project /project/requirements.txt /project/requirements.lock /opt/
RUN pip install --no-cache-dir --constraint /opt/requirements.lock --requirement /opt/requirements.txt
COPY --from=project /project/dist /opt/dist
RUN pip install --no-cache-dir --no-deps /opt/dist/*.whl
# Some device plugins, such as GKE's, mount the driver in /usr/local/nvidia.
ENV SIGMASERVE_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
VOLUME /data

# The last stage is the default.
FROM base AS cpu
# A URL or directory with torch's CPU wheels. PyPI's torch depends on gigabytes of CUDA libraries.
ARG TORCH_WHEELS=https://download.pytorch.org/whl/cpu/torch/
COPY --from=project /project/requirements.txt /project/requirements.lock /opt/
RUN pip install --no-cache-dir --constraint /opt/requirements.lock --no-deps --no-index --find-links "$TORCH_WHEELS" torch \
    && pip install --no-cache-dir --constraint /opt/requirements.lock --requirement /opt/requirements.txt
COPY --from=project /project/dist /opt/dist
RUN pip install --no-cache-dir --no-deps /opt/dist/*.whl
ENV SIGMASERVE_DEVICE=cpu
USER 10001:10001
VOLUME /data
