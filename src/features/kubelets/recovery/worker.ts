// The worker's side: it has each new kubelet key recorded, and asks for a certificate once the kubelet's has expired.

import type { KeyObject } from "node:crypto";
import { formatDuration } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { usableKey } from "../../../core/issuance/reissue.ts";
import { repairsFor } from "../../../core/issuance/repair.ts";
import { type Endpoint, verifiedName } from "../../../core/kubeconfig/read.ts";
import { issuersOf } from "../../../core/trust/bundle.ts";
import { type Credential, find, withMaterials } from "../../../core/trust/model.ts";
import { type Plan, writeAndRestart } from "../../../core/trust/plan.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { formatCertificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { leafIdentity } from "../../../core/x509/identity.ts";
import { createCsr } from "../../../core/x509/issue.ts";
import { formatPrivateKey, generateKey, keyId, successorType } from "../../../core/x509/key.ts";
import { verifyChain } from "../../../core/x509/verify.ts";
import type { Client } from "../../../system/layouts/clients.ts";
import { kubeletCredential, kubeletSubject, nodeNameOf } from "../../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import type { WatchedNode } from "../../../system/runtime/agent/watched-node.ts";
import { CLOCK_FIX, exchange, type ServerIdentity } from "./connection.ts";
import { type HeldKeys, readHeldKeys, saveHeldKeys, withOffered } from "./held-keys.ts";
import { encodeRequest } from "./messages.ts";
import { nodeOf } from "./rules.ts";

/** A worker's kubelet, as far as recovery needs it. */
export interface Worker {
  readonly name: string;
  readonly credential: Credential;
  readonly key: KeyObject;
  readonly kubeconfig: Client;
  readonly server: ServerIdentity;
}

export function workerOf(graph: NodeGraph): Worker {
  const credential = kubeletCredential(graph);
  const key = credential && usableKey(credential);
  const kubeconfig = graph.clients.find(({ name }) => hasRole(graph, name, "kubeletKubeconfig"));
  if (!credential || !key || !kubeconfig) {
    throw new KubetrustError("the kubelet has no kubeconfig with a client certificate and its key", {
      fix: "join this node; if it has joined, run: kubetrust doctor",
    });
  }
  const roots = find(graph, "bundle", kubeconfig.bundle)?.certificates ?? [];
  if (roots.length === 0 || kubeconfig.cluster.insecureSkipTlsVerify) {
    throw new KubetrustError(`${kubeconfig.path} has no CA with which to verify the control plane`, {
      fix: "kubetrust doctor",
    });
  }
  const server = { name: verifiedName(kubeconfig.cluster), roots };
  return { name: nodeNameOf(graph), credential, key, kubeconfig, server };
}

/**
 * An older kubelet links to its new certificate before that is on the disk, so a power cut can leave an empty file.
 * This plan puts back the certificate and key of the last contact.
 */
export function restoration({ files, kubelet }: NodeGraph): Plan {
  const path = kubelet.currentClient;
  if (files.readText(path)?.replaceAll("\0", "") !== "") return { steps: [] };
  const { certificates, offered } = readHeldKeys(files);
  const key = offered.find((each) => certificates[0]?.matchesKey(each));
  if (!key) return { steps: [] };
  const file = { path, content: formatCertificates(certificates) + formatPrivateKey(key), mode: 0o600 };
  const reason = "the kubelet's certificate file is empty";
  return {
    steps: [
      { action: "write", materials: [], files: [file], reason },
      { action: "restart", consumer: "kubelet", reason },
    ],
  };
}

/**
 * Makes one request to one service. The control plane's clock says whether the certificate has expired, as it is the
 * one that the API server goes by. Returns the credential that is now recorded, which is installed if it is new.
 */
export async function contact(node: WatchedNode, worker: Worker, endpoint: Endpoint): Promise<Credential> {
  const { name, credential, key } = worker;
  const { certificate } = credential;
  const certificates = [certificate, ...credential.chain];
  let held = readHeldKeys(node.files);
  const answer = await exchange(endpoint, worker.server, async ({ challenge, time }) => {
    held = await keysFor({ ...held, certificates }, key, time > certificate.notAfter);
    await saveHeldKeys(node, held);
    const { offered, next } = held;
    const csr = next && createCsr(leafIdentity({ ...kubeletSubject(name), usages: ["client"] }), next);
    return await encodeRequest({ challenge, certificate, csr }, next ? [...offered, next] : offered);
  });
  if (answer.result === "refused") {
    const { message = "it gave no reason" } = answer;
    const fix = answer.message ? answer.fix : `see the log of the agent there, or: kubectl describe node ${name}`;
    throw new KubetrustError(`it refused: ${message}`, { fix: fix ?? "see the log of the agent there" });
  }
  if (answer.result === "recorded") {
    await saveHeldKeys(node, { certificates, offered: [key] });
    const ahead = Date.now() - certificate.notAfter.getTime();
    if (ahead <= 0) return credential;
    const message = `it considers the certificate valid, but by this machine's clock it expired ${formatDuration(ahead)} ago`;
    throw new KubetrustError(message, { fix: CLOCK_FIX });
  }
  const after = verified(worker, held, answer.certificates);
  const { steps } = await node.change((graph) => installation(graph, credential, after));
  if (steps.length === 0) throw new KubetrustError("the kubelet's certificate was replaced meanwhile");
  await saveHeldKeys(node, { certificates: [after.certificate, ...after.chain], offered: [after.key] });
  return after;
}

/** A recovery keeps its new key until it has ended, since an earlier try may have been answered without our knowing. */
async function keysFor(
  { certificates, offered, next }: HeldKeys,
  key: KeyObject,
  hasExpired: boolean,
): Promise<HeldKeys> {
  const isUnused = next !== undefined && keyId(next) !== keyId(key);
  if (!hasExpired) return { certificates, offered: withOffered(offered, ...(isUnused ? [next] : []), key) };
  return {
    certificates,
    offered: withOffered(offered, key),
    next: isUnused ? next : await generateKey(successorType(key)),
  };
}

function verified(worker: Worker, held: HeldKeys, pem: string): Credential & { readonly key: KeyObject } {
  const [certificate, ...intermediates] = parseCertificates(pem, "the answer");
  const key = [held.next, ...held.offered].find((each) => each && certificate.matchesKey(each));
  if (!key) throw new KubetrustError("its certificate is for another key");
  if (nodeOf(certificate) !== worker.name) throw new KubetrustError(`its certificate is for "${certificate.subject}"`);
  const { credential, server } = worker;
  const chain = issuersOf(certificate, credential.chain);
  const [fault] = verifyChain(certificate, {
    roots: server.roots,
    intermediates,
    usage: "client",
    now: new Date(),
  }).faults;
  if (!fault) return { ...credential, certificate, key, chain };
  const fix = /^(expired|not-yet-valid)$/.test(fault.code) ? CLOCK_FIX : "run kubetrust doctor on both machines";
  throw new KubetrustError(`its certificate is not valid here: ${fault.message}`, { fix });
}

function installation(graph: NodeGraph, before: Credential, after: Credential): Plan {
  if (!kubeletCredential(graph)?.certificate.equals(before.certificate)) return { steps: [] };
  const copies = repairsFor(withMaterials(graph, [after]), new Set([after.name]), new Date());
  return { steps: writeAndRestart(graph, [after, ...copies.map(({ material }) => material)], "it has expired") };
}
