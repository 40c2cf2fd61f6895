// kubeadm takes a new serving certificate's SANs from its configuration, never from the certificate that it replaces.

import { InputError } from "../../../core/base/errors.ts";
import { listAt, valueAt } from "../../../core/base/yaml.ts";
import type { SanChange } from "../../../core/trust/plan.ts";
import { parseSan, type San, sameSan } from "../../../core/x509/names.ts";
import { editConfiguration, sectionAt } from "./config-map.ts";

const FIELDS: Readonly<Record<string, string>> = {
  apiserver: "apiServer.certSANs",
  "etcd-server": "etcd.local.serverCertSANs",
  "etcd-peer": "etcd.local.peerCertSANs",
};

/** The field of ClusterConfiguration that holds a certificate's extra SANs, if there is one. */
export function sansField(certificate: string): string | undefined {
  return FIELDS[certificate];
}

/** kubeadm rejects its whole configuration if a name does not conform to RFC 1123, such as one with `_`. */
export function kubeadmAccepts({ type, value }: San): boolean {
  const labels = value.replace(/^\*\./, "").split(".");
  return type === "ip" || labels.every((label) => /^[a-z0-9]([a-z0-9-]*[a-z0-9])?$/.test(label));
}

/** A ClusterConfiguration with these changes, and nothing else changed. */
export function withSanChanges(text: string, changes: readonly SanChange[]): string {
  return editConfiguration(text, (config) => {
    for (const { name, added, removed } of changes) {
      const path = sansField(name)?.split(".") ?? [];
      const field = path.pop();
      if (field === undefined || (path[0] === "etcd" && valueAt(config, "etcd", "external"))) continue;
      const before = listAt(config, ...path, field);
      const kept = before.filter((entry) => !removed.some((san) => matchesSan(entry, san)));
      const fresh = added.filter((san) => kubeadmAccepts(san) && !kept.some((entry) => matchesSan(entry, san)));
      if (kept.length === before.length && fresh.length === 0) continue;
      const [section, after] = [sectionAt(config, path), [...kept, ...fresh.map(({ value }) => value)]];
      if (after.length > 0) section[field] = after;
      else delete section[field];
    }
  });
}

function matchesSan(entry: unknown, san: San): boolean {
  try {
    return sameSan(parseSan(String(entry)), san);
  } catch (error) {
    if (error instanceof InputError) return false;
    throw error;
  }
}
