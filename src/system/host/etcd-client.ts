// Requests to etcd, over gRPC. Its JSON gateway may be turned off, or on another port that members do not publish.
import { once } from "node:events";
import type { ClientHttp2Session, IncomingHttpHeaders } from "node:http2";
import { SECOND } from "../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../core/base/errors.ts";
import { type Endpoint, formatServer } from "../../core/kubeconfig/read.ts";
import { type Dial, statusOf, withConnection } from "./handshake.ts";
import { encode, type Fields, Message } from "./protobuf.ts";

export interface EtcdEndpoint extends Endpoint {
  /** The port has no TLS. */
  readonly isPlain?: boolean | undefined;
}

export type EtcdDial = Dial & EtcdEndpoint;

const [OK, PERMISSION_DENIED] = [0, 7];

/** A gRPC message follows a byte that says whether it is compressed, and four with its length. */
const PREFIX = 5;
const MAX_BYTES = 4 * 2 ** 20;

interface Answer {
  readonly status: number;
  readonly reason: string;
  readonly body: Buffer;
}

async function exchange(session: ClientHttp2Session, dial: Dial, method: string, request: Fields): Promise<Answer> {
  try {
    const stream = session
      .on("error", () => undefined)
      .request({
        ":method": "POST",
        ":path": `/etcdserverpb.${method}`,
        "content-type": "application/grpc",
        te: "trailers",
      });
    const [prefix, message] = [Buffer.alloc(PREFIX), encode(request)];
    prefix.writeUInt32BE(message.length, 1);
    const [headers, chunks]: [IncomingHttpHeaders, Buffer[]] = [{}, []];
    const note = (more: IncomingHttpHeaders): unknown => Object.assign(headers, more);
    let size = 0;
    stream.on("data", (chunk: Buffer) => {
      size += chunk.length;
      if (size > MAX_BYTES) stream.destroy(new Error("its answer is larger than 4 MiB"));
      else chunks.push(chunk);
    });
    stream
      .on("response", note)
      .on("trailers", note)
      .end(Buffer.concat([prefix, message]));
    await once(stream, "close", { signal: AbortSignal.timeout(dial.timeout ?? 5 * SECOND) });
    if (headers["grpc-status"] === undefined) throw new Error("it returned no gRPC status");
    const body = Buffer.concat(chunks).subarray(PREFIX);
    return { status: Number(headers["grpc-status"]), reason: String(headers["grpc-message"]), body };
  } catch (cause) {
    throw new KubetrustError(`no answer from etcd at ${dial.host}:${dial.port}: ${messageOf(cause)}`, { cause });
  } finally {
    session.destroy();
  }
}

async function send(dial: EtcdDial, method: string, request: Fields): Promise<Answer> {
  // Most commands never speak gRPC, so they do not pay for loading HTTP/2.
  const { connect } = await import("node:http2");
  if (dial.isPlain) return exchange(connect(formatServer(dial).replace("https:", "http:")), dial, method, request);
  return withConnection({ ...dial, protocol: "h2" }, (socket) =>
    exchange(connect("https://etcd", { createConnection: () => socket }), dial, method, request),
  );
}

/** Calls a method of etcd's API, such as `KV/Range`, and throws unless it succeeds. */
export async function callEtcd(dial: EtcdDial, method: string, request: Fields = {}): Promise<Message> {
  const { status, reason, body } = await send(dial, method, request);
  if (status !== OK) throw new KubetrustError(`etcd refuses ${method}: ${reason}`);
  return new Message(body);
}

/** The gRPC status of the read through the leader that `etcdctl endpoint health` makes. */
async function readStatus(dial: EtcdDial): Promise<number> {
  return (await send(dial, "KV/Range", { 1: "health" })).status;
}

function readError(status: number): string | undefined {
  return status === OK || status === PERMISSION_DENIED ? undefined : `a read from it fails with gRPC status ${status}`;
}

/**
 * Why the member at a client URL is not healthy, or undefined if it is. It rejects if the member does not answer.
 * Both checks read through the leader, so a member that is cut off or far behind fails them.
 */
export async function memberHealthError(dial: EtcdDial): Promise<string | undefined> {
  if (dial.isPlain) return readError(await readStatus(dial));
  let status: number;
  try {
    status = await statusOf(dial, "/health");
  } catch (error) {
    // With `--listen-client-http-urls`, the port serves only gRPC.
    return readError(await readStatus(dial).catch(() => Promise.reject(error)));
  }
  return status === 200 ? undefined : `its health check answers ${status}`;
}

/** Whether a member's client or peer port accepts the credential of `dial`. etcd rejects a bad one in the handshake. */
export function memberAccepts(dial: Dial): Promise<boolean> {
  return statusOf(dial, "/version")
    .catch(() => readStatus(dial))
    .then(
      () => true,
      () => false,
    );
}
