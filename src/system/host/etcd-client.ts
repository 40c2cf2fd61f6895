// Requests to etcd. With `--listen-client-http-urls`, the client port serves only gRPC, and HTTP is on those URLs.
import { once } from "node:events";
import { connect, type IncomingHttpHeaders } from "node:http2";
import { SECOND } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import { type Dial, statusOf, withConnection } from "./handshake.ts";

const [OK, PERMISSION_DENIED] = [0, 7];

/** The RangeRequest for the key `health` that `etcdctl endpoint health` sends: uncompressed, 8 bytes, 6 in field 1. */
const READ_HEALTH = Buffer.concat([Buffer.from([0, 0, 0, 0, 8, 0x0a, 6]), Buffer.from("health")]);

/** The gRPC status of a read through the leader. */
function readStatus(dial: Dial): Promise<number> {
  return withConnection({ ...dial, protocol: "h2" }, async (socket) => {
    const session = connect("https://etcd", { createConnection: () => socket }).on("error", () => undefined);
    try {
      const stream = session.request({
        ":method": "POST",
        ":path": "/etcdserverpb.KV/Range",
        "content-type": "application/grpc",
        te: "trailers",
      });
      let status: number | undefined;
      const note = (headers: IncomingHttpHeaders): void => {
        if (headers["grpc-status"] !== undefined) status = Number(headers["grpc-status"]);
      };
      stream.on("response", note).on("trailers", note).end(READ_HEALTH).resume();
      await once(stream, "close", { signal: AbortSignal.timeout(dial.timeout ?? 5 * SECOND) });
      if (status === undefined) throw new KubetrustError(`${dial.host}:${dial.port} returned no gRPC status`);
      return status;
    } finally {
      session.destroy();
    }
  });
}

/**
 * Why the member at a client URL is not healthy, or undefined if it is. It rejects if the member does not answer.
 * Both checks read through the leader, so a member that is cut off or far behind fails them.
 */
export async function memberHealthError(dial: Dial): Promise<string | undefined> {
  let status: number;
  try {
    status = await statusOf(dial, "/health");
  } catch (error) {
    // The port may serve only gRPC, and members do not publish their HTTP URLs, so the check falls back to gRPC.
    const code = await readStatus(dial).catch(() => Promise.reject(error));
    return code === OK || code === PERMISSION_DENIED ? undefined : `a read from it fails with gRPC status ${code}`;
  }
  return status === 200 ? undefined : `its health check answers ${status}`;
}

/** Whether the member at a client URL accepts the credential of `dial`. etcd rejects a bad one during the handshake. */
export function memberAccepts(dial: Dial): Promise<boolean> {
  return statusOf(dial, "/version")
    .catch(() => readStatus(dial))
    .then(
      () => true,
      () => false,
    );
}
