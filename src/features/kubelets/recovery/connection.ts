// The worker's TLS connection to the recovery service, and the reading of messages at both ends.

import { once } from "node:events";
import { isIP } from "node:net";
import { checkServerIdentity, connect, type PeerCertificate, type TLSSocket } from "node:tls";
import { formatDuration, SECOND } from "../../../core/base/duration.ts";
import { codeOf, KubetrustError, messageOf } from "../../../core/base/errors.ts";
import type { Endpoint } from "../../../core/kubeconfig/read.ts";
import { Certificate, formatCertificates } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { NODE_USER_PREFIX, NODES_GROUP } from "../plan/requests.ts";
import { type Answer, type Challenge, decodeAnswer, decodeChallenge, MAX_MESSAGE_BYTES } from "./messages.ts";

/** The time for the handshake and the first message, in each direction. */
export const OPENING_TIME: number = 5 * SECOND;
/** The time for an answer, which may need the API server and a signer. */
export const ANSWER_TIME: number = 45 * SECOND;

export const CLOCK_FIX = "compare this machine's clock with the control plane's";

/** Reads one message. A side sends nothing more until it has had a reply, so whatever follows the line is dropped. */
export function readLine(socket: TLSSocket): Promise<string> {
  return new Promise((resolve, reject) => {
    // One buffer, since a list of tiny chunks would take far more memory than their bytes.
    const buffer = Buffer.alloc(MAX_MESSAGE_BYTES);
    let length = 0;
    const onClose = (): void => reject(socket.errored ?? new KubetrustError("the connection was closed"));
    const onData = (chunk: Buffer): void => {
      const end = chunk.indexOf("\n");
      const size = end < 0 ? chunk.length : end;
      const isTooLong = length + size > MAX_MESSAGE_BYTES;
      length += chunk.copy(buffer, length, 0, size);
      if (end < 0 && !isTooLong) return;
      socket.off("data", onData).off("close", onClose).pause();
      if (isTooLong) reject(new KubetrustError(`a message is longer than ${MAX_MESSAGE_BYTES} bytes`));
      else resolve(buffer.toString("utf8", 0, length));
    };
    if (socket.destroyed) onClose();
    else socket.on("data", onData).on("close", onClose).resume();
  });
}

/** What the kubelet requires of the API server. The service must meet the same, at whatever address it is dialled. */
export interface ServerIdentity {
  readonly name: string;
  readonly roots: readonly Certificate[];
}

/** A kubelet chooses the names in its serving certificate, but the signer always puts it in the group of nodes. */
function identityFault(name: string, peer: PeerCertificate): Error | undefined {
  const { commonName, organizations } = detailsOf(new Certificate(peer.raw));
  const isKubelet = organizations.includes(NODES_GROUP) || commonName.startsWith(NODE_USER_PREFIX);
  return isKubelet ? new KubetrustError("it presents a kubelet's certificate") : checkServerIdentity(name, peer);
}

/** Connects, verifies the service, and sends the request that `respond` makes for its challenge. */
export async function exchange(
  { host, port }: Endpoint,
  { name, roots }: ServerIdentity,
  respond: (challenge: Challenge) => Promise<string>,
): Promise<Answer> {
  const socket = connect({
    host,
    port,
    ...(!isIP(name) && { servername: name.replace(/\.$/, "") }),
    ca: formatCertificates(roots),
    allowPartialTrustChain: true,
    rejectUnauthorized: true,
    minVersion: "TLSv1.3",
    checkServerIdentity: (_, peer) => identityFault(name, peer),
  }).on("error", () => undefined);
  const limit = (time: number): NodeJS.Timeout =>
    setTimeout(() => socket.destroy(new KubetrustError(`no answer within ${formatDuration(time)}`)), time);
  let timer = limit(OPENING_TIME);
  try {
    await once(socket, "secureConnect");
    const challenge = decodeChallenge(await readLine(socket));
    clearTimeout(timer);
    timer = limit(ANSWER_TIME);
    socket.write(await respond(challenge));
    return decodeAnswer(await readLine(socket));
  } catch (cause) {
    if (cause instanceof KubetrustError) throw cause;
    throw new KubetrustError(messageOf(cause) || (codeOf(cause) ?? "no connection"), { cause, fix: fixFor(cause) });
  } finally {
    clearTimeout(timer);
    socket.destroy();
  }
}

function fixFor(error: unknown): string | undefined {
  const code = codeOf(error) ?? "";
  if (/^CERT_(HAS_EXPIRED|NOT_YET_VALID)$/.test(code)) return CLOCK_FIX;
  if (/UNABLE_TO_|SELF_SIGNED|CERT_SIGNATURE/.test(code))
    return "if the cluster's CA was replaced while this worker was off, join it again";
  return undefined;
}
