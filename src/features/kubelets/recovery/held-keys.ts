// The keys that a worker keeps because one of them is, or may be, the recorded one. A key is stored before it is
// offered, so neither a lost answer nor a power cut can leave the record with a key that the worker lacks.

import type { KeyObject } from "node:crypto";
import { KubetrustError } from "../../../core/base/errors.ts";
import { type Certificate, formatCertificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { formatPrivateKey, keyId, privateKeysIn } from "../../../core/x509/key.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import { statePath } from "../../../system/host/state-folder.ts";
import type { WatchedNode } from "../../../system/runtime/agent/watched-node.ts";
import { commit } from "../../../system/transaction/commit.ts";
import { MAX_SIGNATURES } from "./messages.ts";

const VERSION = "1";
const HEADER = "kubetrust recovery keys, version";
const NEXT = "next:\n";

export interface HeldKeys {
  /** The kubelet's certificate and its chain at the last contact. Its key is one of `offered`. */
  readonly certificates: readonly Certificate[];
  /** The key that was last confirmed as recorded, and then those that were offered since. */
  readonly offered: readonly KeyObject[];
  /** The new key of a recovery that has not ended. */
  readonly next?: KeyObject | undefined;
}

const pathOf = (files: NodeFiles): string => statePath(files, "recovery.key");

export function readHeldKeys(files: NodeFiles): HeldKeys {
  const text = (files.readText(pathOf(files)) ?? "").replaceAll("\r\n", "\n");
  const version = new RegExp(`^${HEADER} (\\d+)`).exec(text)?.[1] ?? VERSION;
  if (version !== VERSION) {
    const message = `${pathOf(files)} has format version ${version}, and this kubetrust reads version ${VERSION}`;
    throw new KubetrustError(message, { fix: "use the kubetrust that wrote it, or a newer one" });
  }
  const [offered = "", next = ""] = text.split(NEXT);
  const certificates = offered.includes("BEGIN CERTIFICATE") ? parseCertificates(offered, pathOf(files)) : [];
  return { certificates, offered: privateKeysIn(offered), next: privateKeysIn(next)[0] };
}

/** Adds `key` to the offered keys. If they become too many for one request, the confirmed one and the latest stay. */
export function withOffered(offered: readonly KeyObject[], ...keys: readonly KeyObject[]): KeyObject[] {
  const all = [...new Map([...offered, ...keys].map((each) => [keyId(each), each])).values()];
  return [...all.slice(0, 1), ...all.slice(1).slice(2 - MAX_SIGNATURES)];
}

export async function saveHeldKeys(node: WatchedNode, { certificates, offered, next }: HeldKeys): Promise<void> {
  const { files } = node;
  const parts = [
    `${HEADER} ${VERSION}\n`,
    formatCertificates(certificates),
    ...offered.map(formatPrivateKey),
    next ? NEXT + formatPrivateKey(next) : "",
  ];
  const write = { path: pathOf(files), content: parts.join(""), mode: 0o600 };
  if (files.readText(write.path) === write.content) return;
  const info = { command: "agent", reason: "the keys for worker recovery", keep: false, restarts: [] };
  await node.locked(async () => commit(files, [write], info));
}
