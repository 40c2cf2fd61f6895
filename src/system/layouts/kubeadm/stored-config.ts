// Implements `StoredConfig` for the ConfigMaps kubeadm-config and kubelet-config.

import { shellQuote } from "../../../core/base/text.ts";
import type { Notice, SanChange } from "../../../core/trust/plan.ts";
import type { San } from "../../../core/x509/names.ts";
import { sameSan } from "../../../core/x509/names.ts";
import type { StoredConfig } from "../installer.ts";
import type { Machine } from "../machine.ts";
import type { Component } from "../static-pod.ts";
import { kubeletCaFile, setExtraArgs, setServerTlsBootstrap, updateConfiguration } from "./config-map.ts";
import { builtInSans } from "./profiles.ts";
import { kubeadmAccepts, sansField, withSanChanges } from "./sans.ts";

export const kubeadmConfig: StoredConfig = {
  apply: (client, edit, dryRun) =>
    "flags" in edit
      ? setExtraArgs(client, edit.consumer as Component, edit.flags, { dryRun })
      : "serverTlsBootstrap" in edit
        ? setServerTlsBootstrap(client, edit.serverTlsBootstrap, { dryRun })
        : updateConfiguration(client, (text) => withSanChanges(text, edit.sans), { dryRun }),
  kubeletCaFile,
  holdsSans: (certificate) => sansField(certificate) !== undefined,
  sanLimits: unsupportedSanNotices,
  sansNotRecorded: notRecorded,
};

const listed = (sans: readonly San[]): string => sans.map(({ value }) => value).join(", ");

function notRecorded(changes: readonly SanChange[], cause: string): Notice[] {
  const edits = changes.flatMap(({ name, added, removed }) => [
    ...(added.some(kubeadmAccepts) ? [`add ${listed(added.filter(kubeadmAccepts))} to ${sansField(name)}`] : []),
    ...(removed.length > 0 ? [`remove ${listed(removed)} from ${sansField(name)}`] : []),
  ]);
  const names = changes.map(({ name }) => name).join(" or ");
  const notice = {
    message: `kubeadm-config was not updated, so kubeadm undoes the SAN change when it regenerates ${names}: ${cause}`,
    fix: `${edits.join(", and ")}, with: kubectl -n kube-system edit configmap kubeadm-config`,
  };
  return edits.length > 0 ? [notice] : [];
}

/** Warns about the SAN changes that a ClusterConfiguration can't express. */
function unsupportedSanNotices(node: Machine, { name, added, removed }: SanChange): Notice[] {
  const refused = added.filter((san) => !kubeadmAccepts(san));
  const builtIn = builtInSans(node, name);
  const returning = removed.filter((san) => builtIn.some((each) => sameSan(each, san)));
  const about = (sans: readonly San[], message: string, flag: string): Notice[] => {
    const flags = sans.map(({ value }) => `${flag} ${shellQuote(value)}`).join(" ");
    return sans.length > 0
      ? [{ message, fix: `after kubeadm has done so, run: kubetrust renew ${name} ${flags}` }]
      : [];
  };
  return [
    ...about(
      refused,
      `kubeadm does not accept ${listed(refused)} as a SAN, so it omits that when it regenerates ${name}`,
      "--add-san",
    ),
    ...about(returning, `kubeadm adds ${listed(returning)} back when it regenerates ${name}`, "--remove-san"),
  ];
}
