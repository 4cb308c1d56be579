FROM python:3.13-slim-trixie AS build
ENV VIRTUAL_ENV=/opt/tokenroom PATH=/opt/uv/bin:$PATH UV_CONSTRAINT=constraints.txt
# The container cannot write its bytecode, so every start would compile the libraries again.
ENV UV_COMPILE_BYTECODE=1
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN python -m venv /opt/uv && pip install --quiet --constraint constraints.txt uv
RUN python -m venv --without-pip /opt/tokenroom && \
    uv pip install --requirements pyproject.toml --extra agents --extra alerts --extra nats
COPY . .
RUN uv pip install --no-deps --prefix /opt/own .

FROM python:3.13-slim-trixie
# tini reaps the watchers that engines leave behind. llama.cpp's releases need the two libraries.
RUN apt-get update && apt-get install --yes --no-install-recommends tini libgomp1 libvulkan1 && \
    rm -rf /var/lib/apt/lists/* && \
    useradd --uid 10001 --user-group --home-dir /var/cache/tokenroom tokenroom && \
    install -d -o tokenroom -g tokenroom -m 700 /var/lib/tokenroom /var/cache/tokenroom
# Two layers, so that a change of the code leaves the libraries' layer as it is.
COPY --from=build /opt/tokenroom /opt/tokenroom
COPY --from=build /opt/own /opt/tokenroom
COPY deploy/healthcheck.py /opt/healthcheck.py
# No CUDA here: NVIDIA's runtime brings the driver, and the box fetches the rest.
ENV PATH=/opt/tokenroom/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility
ENV TOKENROOM_HOME=/var/lib/tokenroom TOKENROOM_CACHE=/var/cache/tokenroom
USER 10001:10001
WORKDIR /var/lib/tokenroom
VOLUME ["/var/lib/tokenroom", "/var/cache/tokenroom"]
EXPOSE 8099 8444
ENTRYPOINT ["tini", "--", "tokenroom"]
CMD ["--help"]
