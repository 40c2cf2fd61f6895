# From the top of a checkout: docker build -f deploy/Dockerfile -t kubetrust .
FROM --platform=$BUILDPLATFORM node:24-slim AS build
WORKDIR /src
COPY package.json package-lock.json ./
RUN npm ci --ignore-scripts
COPY . .
RUN npm run build && mkdir dist/compile-cache

# Of the same Debian release as the image, whose libc is all that flock needs.
FROM debian:13-slim AS tools

# The command is one file without native code, so the image needs only Node, and flock for the agent's lock on a node:
# no shell, no package manager.
FROM gcr.io/distroless/nodejs24-debian13:nonroot
COPY --from=build /src/dist/kubetrust.cjs /app/kubetrust.cjs
COPY --from=build /src/dist/bin.cjs /app/bin.cjs
COPY --from=tools /usr/bin/flock /usr/bin/flock
COPY --from=build /src/dist/THIRD-PARTY-NOTICES.txt /app/
COPY LICENSE /app/LICENSE
# Node fills its compile cache here at the first start, unless the root file system is read-only.
COPY --chown=65532:65532 --from=build /src/dist/compile-cache /app/compile-cache
USER 65532:65532
ENTRYPOINT ["/nodejs/bin/node", "/app/bin.cjs"]
CMD ["controller"]
