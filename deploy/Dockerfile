# From the top of the repository: docker build -f deploy/Dockerfile -t fleetcap .
# BUILD_IMAGE needs Rust, a C compiler and root certificates. BASE_IMAGE needs only a C library that is no older.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
ARG PROFILE=release
COPY . /source
RUN cargo install --locked --path /source/cli --profile "$PROFILE" --no-track --root /out/usr/local --target-dir /build \
    && rm -r /build
# The roots are for a sidecar's https upstreams.
RUN install -d -o 65532 -g 65532 /out/data && cp --parents /etc/ssl/certs/ca-certificates.crt /out

FROM ${BASE_IMAGE}
COPY --from=build /out /
USER 65532:65532
ENV FLEETCAP_SERVE_DATA_DIR=/data
EXPOSE 7400 7401
ENTRYPOINT ["fleetcap"]
CMD ["--help"]
