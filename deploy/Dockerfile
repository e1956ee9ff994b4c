# One image for the server, its workers and the operator. Build it in the clone's root: see docs/deployment.md.
# The digest has no default, so that the base is one that you chose, and not whatever the tag means today.
ARG PYTHON_DIGEST

FROM python:3.11-slim@sha256:${PYTHON_DIGEST} AS build
WORKDIR /source
COPY LICENSE README.md constraints.txt pyproject.toml ./
COPY src src
RUN python -m venv /opt/gradward \
    && /opt/gradward/bin/pip install --no-cache-dir --constraint constraints.txt ".[prometheus]"

FROM python:3.11-slim@sha256:${PYTHON_DIGEST}
# A new volume takes this folder's owner.
RUN install -d -o 10001 -g 10001 -m 0700 /var/lib/gradward
COPY --from=build /opt/gradward /opt/gradward
COPY examples/server/*.py /job/
WORKDIR /job
# The user has no entry in /etc/passwd. torch names its cache after USER, and /tmp is the one place for caches.
ENV PATH=/opt/gradward/bin:/usr/local/bin:/usr/bin:/bin \
    PYTHONPATH=/job \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1 \
    USER=gradward \
    HOME=/tmp
USER 10001:10001
EXPOSE 7420
# A container's first process ignores SIGTERM unless it has a handler, and a worker has none. On SIGINT a worker
# leaves the job, and the server saves a checkpoint.
STOPSIGNAL SIGINT
# Port 7420 (1CFC) is being listened on (0A).
HEALTHCHECK --interval=10s --start-period=10m \
    CMD ["grep", "-qsE", ":1CFC 0+:0000 0A ", "/proc/net/tcp", "/proc/net/tcp6"]
CMD ["python", "-m", "gradward", "serve", "/etc/gradward/job.toml"]
