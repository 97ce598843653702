# One image with `anabranch` and `anabranch-demo`. Build it from the top of the repository:
#
#   docker build -f deploy/Dockerfile -t anabranch:local .                       # from source
#   docker build -f deploy/Dockerfile -t anabranch:local --target prebuilt .     # from binaries in target/prebuilt

# RUN_IMAGE needs glibc, no older than the one that the binaries were built with, and libgcc. It needs no shell.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUN_IMAGE=gcr.io/distroless/cc-debian12:nonroot

FROM ${RUN_IMAGE} AS empty
WORKDIR /empty

FROM ${RUN_IMAGE} AS base
# A new volume takes its owner from the directory that it covers.
COPY --from=empty --chown=65532:65532 /empty /data
WORKDIR /data
USER 65532:65532
# The default command serves clients on the host at 9092, and those in other containers at 19092. Its console
# is at 9080. Without --auth each of these gives full control, so publish them on 127.0.0.1 only.
ENV PATH=/opt/anabranch:/usr/local/bin:/usr/bin:/bin \
    ANABRANCH_LISTEN=0.0.0.0:9092,containers=0.0.0.0:19092 \
    ANABRANCH_PUBLISHED=true \
    ANABRANCH_HTTP_LISTEN=0.0.0.0:9080
EXPOSE 9092 9080
HEALTHCHECK --interval=3s --timeout=5s --start-period=5m CMD ["anabranch", "probe"]
ENTRYPOINT ["anabranch"]
CMD ["dev"]

# Docker's older builder runs every stage up to its target. So this one comes before those that compile, and must pass
# when there are no binaries, which a pattern does beside a file that exists. Scanners read Cargo.lock.
FROM base AS prebuilt
COPY Cargo.lock target/prebuilt/anabranch* /opt/anabranch/

# The manifests, with empty programs. This stays the same when only our code changes.
FROM ${BUILD_IMAGE} AS skeleton
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN mkdir /skeleton \
    && cp --parents Cargo.toml Cargo.lock crates/*/Cargo.toml /skeleton \
    && for file in $(find crates -name lib.rs -o -name main.rs -o -name build.rs); do \
        mkdir -p "/skeleton/${file%/*}" && echo '#[allow(dead_code)] fn main() {}' > "/skeleton/$file"; \
    done

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
ENV CARGO_PROFILE_RELEASE_STRIP=symbols
COPY --from=skeleton /skeleton ./
RUN cargo build --locked --release --package anabranch-cli --package anabranch-demo
COPY proto proto
COPY crates crates
# Cargo goes by file times, and the real sources may be older than the empty ones. Git for Windows checks a
# link out as a file.
RUN ln -sfn ../../proto crates/api/proto \
    && find crates -name '*.rs' -exec touch {} + \
    && cargo build --locked --release --package anabranch-cli --package anabranch-demo

FROM base AS source
COPY --from=build /source/Cargo.lock /source/target/release/anabranch /source/target/release/anabranch-demo \
    /opt/anabranch/
