# The operator, the gateway, the guard and the command line. `make image IMAGE=...` builds and pushes it.
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE} AS package
COPY requirements/build.txt /tmp/
RUN python3 -m venv /opt/roundhouse \
    && /opt/roundhouse/bin/pip install --no-cache-dir --require-hashes --requirement /tmp/build.txt
COPY pyproject.toml README.md LICENSE /src/
COPY operator /src/operator
RUN /opt/roundhouse/bin/pip install --no-cache-dir --no-build-isolation --no-deps --root /out /src

FROM ${BASE}
# HAProxy is the guard in front of an engine.
RUN apt-get update && apt-get install --yes --no-install-recommends haproxy && rm -rf /var/lib/apt/lists/*
COPY requirements/runtime.txt /tmp/
RUN python3 -m venv /opt/roundhouse \
    && /opt/roundhouse/bin/pip install --no-cache-dir --require-hashes --requirement /tmp/runtime.txt
ENV PATH=/opt/roundhouse/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["roundhouse"]
# Last, so that a change to the source rebuilds one small layer.
COPY --from=package /out/opt/roundhouse /opt/roundhouse
