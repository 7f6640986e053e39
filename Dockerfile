# CI replays these steps with .ci/replay_dockerfile.py, which knows only the instructions used here.

FROM python:3.11-slim AS build
ARG TORCH=torch==2.13.0
# Where pip's own index has only CUDA builds of torch, PyTorch's CPU index saves several GB.
ARG TORCH_INDEX_URL=""
# More for pip to install, such as "ray[default]==2.61.0" for KubeRay.
ARG PACKAGES=""
ENV PIP_NO_CACHE_DIR=1
# Torch has a layer of its own, which a change to the source leaves alone. It is seldom imported,
# so its bytecode is left out.
RUN python -m venv /opt/shardmill \
    && /opt/shardmill/bin/pip install --quiet --no-compile \
       ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$TORCH"
WORKDIR /src
COPY pyproject.toml README.md ./
COPY workers workers
COPY app app
RUN /opt/shardmill/bin/pip install --quiet . $PACKAGES

FROM python:3.11-slim
COPY --from=build /opt/shardmill /opt/shardmill
# Open to all, as /tmp is, so that the image runs under any user id.
RUN install -d -m 1777 /var/lib/shardmill /data
# A user id without an account has neither a name nor a home, and some libraries ask for both.
ENV PATH=/opt/shardmill/bin:$PATH \
    USER=shardmill \
    HOME=/var/lib/shardmill \
    SHARDMILL_STATE_DIR=/var/lib/shardmill \
    SHARDMILL_HOST=0.0.0.0 \
    SHARDMILL_PORT=8000
USER 10001
WORKDIR /data
VOLUME /var/lib/shardmill
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD python -I -c "import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', $SHARDMILL_PORT); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"
ENTRYPOINT ["shardmill"]
CMD ["serve"]
