# From the top of the repository: docker build -f deploy/Dockerfile -t fleetcap .
# BUILD_IMAGE needs Rust, a C compiler and root certificates. BASE_IMAGE needs only a C library that is no older.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
ARG PROFILE=release
COPY . /source
RUN cargo install --locked --path /source/cli --profile "$PROFILE" --root /out --target-dir /build \
    && rm -r /build && mkdir /out/data

FROM ${BASE_IMAGE}
# For a sidecar's https upstreams.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/fleetcap /usr/local/bin/
COPY --from=build --chown=65532:65532 /out/data /data
USER 65532:65532
ENV FLEETCAP_SERVE_DATA_DIR=/data
EXPOSE 7400 7401
ENTRYPOINT ["fleetcap"]
CMD ["--help"]
