// The recovery port of a control-plane agent. Each connection has a challenge of its own and carries one request, so
// a challenge needs no storage, can't be used twice, and means nothing to another control-plane node.

import { randomBytes } from "node:crypto";
import { createServer, type Socket } from "node:net";
import { createSecureContext, type SecureContext, TLSSocket } from "node:tls";
import { KubetrustError } from "../../../core/base/errors.ts";
import { type Credential, find } from "../../../core/trust/model.ts";
import { formatCertificates } from "../../../core/x509/certificate.ts";
import { formatPrivateKey } from "../../../core/x509/key.ts";
import { servingCredential } from "../../../system/layouts/api-server.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import type { WatchedNode } from "../../../system/runtime/agent/watched-node.ts";
import { type ListenAddress, listenOn } from "../../../system/runtime/server.ts";
import { ANSWER_TIME, OPENING_TIME, readLine } from "./connection.ts";
import { Admission, type Connection } from "./limits.ts";
import { encodeAnswer, encodeChallenge } from "./messages.ts";
import type { RecoveryService } from "./service.ts";

export interface Listener {
  readonly port: number;
  close(): void;
}

const contexts = new WeakMap<Credential, SecureContext>();

/** The certificate that this node's API server presents under `host`, which is the one that workers can verify. */
export function contextFor(graph: NodeGraph, host: string): SecureContext {
  const credential = find(graph, "credential", graph.apiServer && servingCredential(graph.apiServer, host));
  if (!credential?.key) {
    throw new KubetrustError("cannot answer workers: the API server's certificate or key can't be read", {
      fix: "kubetrust doctor",
    });
  }
  const { certificate, chain, key } = credential;
  const context =
    contexts.get(credential) ??
    createSecureContext({
      cert: formatCertificates([certificate, ...chain]),
      key: formatPrivateKey(key),
      minVersion: "TLSv1.3",
    });
  contexts.set(credential, context);
  return context;
}

export async function startListener(node: WatchedNode, at: ListenAddress, service: RecoveryService): Promise<Listener> {
  const admission = new Admission();
  const open = new Set<Socket>();

  async function serve(plain: Socket, connection: Connection): Promise<void> {
    const { graph } = node;
    const host = (plain.localAddress ?? "").replace(/^::ffff:/, "");
    const fallback = contextFor(graph, host);
    const socket = new TLSSocket(plain, {
      isServer: true,
      secureContext: fallback,
      SNICallback: (name, done) => {
        try {
          done(null, contextFor(graph, name));
        } catch {
          done(null, fallback);
        }
      },
    }).on("error", () => plain.destroy());
    // The limit is on the whole exchange, so a byte now and then does not keep a connection open.
    let timer = setTimeout(() => plain.destroy(), OPENING_TIME);
    plain.on("close", () => clearTimeout(timer));
    const challenge = randomBytes(32).toString("base64url");
    socket.write(encodeChallenge({ challenge, time: new Date() }));
    const line = await readLine(socket);
    const vouch = (): void => {
      admission.vouch(connection);
      clearTimeout(timer);
      if (!plain.destroyed) timer = setTimeout(() => plain.destroy(), ANSWER_TIME);
    };
    const answer = await service.answer(line, challenge, { address: connection.address, vouch });
    socket.end(encodeAnswer(answer), () => plain.destroy());
  }

  const server = createServer({ pauseOnConnect: true }, (plain) => {
    const address = (plain.remoteAddress ?? "").replace(/^::ffff:/, "");
    const connection: Connection = { address, destroy: () => void plain.destroy() };
    const drop = (): void => {
      plain.destroy();
      service.countDropped();
    };
    plain.on("error", () => undefined);
    if (!admission.admit(connection)) return drop();
    open.add(plain);
    plain.on("close", () => {
      open.delete(plain);
      admission.release(connection);
    });
    serve(plain, connection).catch(drop);
  });
  const port = await listenOn(server, at);
  // A failed accept, as when descriptors run out, must not end the agent.
  server.on("error", () => service.countDropped());
  return {
    port,
    close(): void {
      server.close();
      for (const socket of open) socket.destroy();
    },
  };
}
