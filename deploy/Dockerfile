# One image for Ray's head and its workers. See docs/reference/deployment.md. From the top of the checkout:
#
#   docker build -f deploy/Dockerfile -t registry.example.com/tilewright:0.1.0 .
#   docker run --rm --gpus all --shm-size 1g --user "$(id -u):$(id -g)" -e HOME=/tmp -v /data:/data \
#     registry.example.com/tilewright:0.1.0 tilewright run /data/raw.zarr /data/smooth.zarr gaussian sigma=2
#
# Add your tasks' libraries in an image built on this one. It takes three values from --build-arg:
#
#   EXTRA   cuda13 needs driver 580 or later. Empty makes an image for CPUs.
#   RAY     2.55 or later. Give KubeRay's manifests the same `rayVersion`.
#   PYTHON  To submit tasks of your own, match the Python that you submit from.
#
ARG PYTHON=3.11
FROM python:${PYTHON}-slim-bookworm

# gcc builds the two C libraries. KubeRay's probes call wget. Ray's cluster launcher needs the others.
RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev wget openssh-client procps rsync \
 && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml setup.py README.md /src/
COPY api /src/api
COPY cluster /src/cluster
COPY core /src/core
COPY storage /src/storage
COPY tasks /src/tasks

# The extra brings CUDA's libraries, so the node supplies only the driver. No venv: a login shell resets PATH.
ARG EXTRA=cuda12
ARG RAY=2.61.0
RUN pip install --no-cache-dir "/src${EXTRA:+[$EXTRA]}" "ray==$RAY" \
 && rm -rf /src \
 && tilewright ops > /dev/null

# Without that file in its HOME, Ray's head asks the metadata addresses of three clouds.
RUN useradd --create-home --uid 1000 tilewright \
 && echo '{}' > /home/tilewright/ray_bootstrap_config.yaml

# GKE mounts the driver in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=${PATH}:/usr/local/nvidia/bin \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled

USER 1000
WORKDIR /home/tilewright
CMD ["tilewright", "--help"]
