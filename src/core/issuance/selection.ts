// Resolves the certificate names on the command line to credentials.

import { InputError } from "../base/errors.ts";
import { suggestion } from "../base/suggest.ts";
import type { LinkFault } from "../trust/links.ts";
import { allOf, type Credential, find, type Link, type TrustGraph } from "../trust/model.ts";
import { hasRole } from "../trust/roles.ts";
import { detailsOf } from "../x509/details.ts";
import { coversHost, type San, sameSan } from "../x509/names.ts";

/** The selected names, or undefined for all. A name may be that of a damaged credential, which the graph lacks. */
export function selectNames(graph: TrustGraph, typed: readonly string[]): Set<string> | undefined {
  if (typed.length === 0 || typed.includes("all")) return undefined;
  const credentials = allOf(graph, "credential").map(({ name }) => name);
  const kubelet = credentials.filter((name) => hasRole(graph, name, "kubeletClient", "kubeletKubeconfig"));
  const known = [...credentials, ...(kubelet.length > 0 ? ["kubelet"] : [])];
  return new Set(
    typed
      .flatMap((list) => list.split(","))
      .flatMap((name) => {
        if (kubelet.length > 0 && (name === "kubelet" || hasRole(graph, name, "kubeletKubeconfig"))) return kubelet;
        if (find(graph, "authority", name)) {
          throw new InputError(`${name} is a CA, and renewal is for the certificates that it signs`, {
            fix: `extend it with: kubetrust rotate-ca ${name} --extend`,
          });
        }
        if (credentials.includes(name) || graph.damage.some((each) => each.name === name)) return [name];
        throw new InputError(`this node has no certificate named "${name}"`, { fix: suggestion(name, known) });
      }),
  );
}

export interface SanChanges {
  readonly addSans?: readonly San[] | undefined;
  readonly removeSans?: readonly San[] | undefined;
}

/** The credentials whose SANs change: the serving certificates among `names`, or the API server's if none are named. */
export function sanTargets(
  graph: TrustGraph,
  names: ReadonlySet<string> | undefined,
  changes: SanChanges,
): Credential[] {
  const { addSans = [], removeSans = [] } = changes;
  if (addSans.length + removeSans.length === 0) return [];
  const both = addSans.find((san) => removeSans.some((other) => sameSan(san, other)));
  if (both) throw new InputError(`${both.value} is both added and removed`);
  const targets = [...(names ?? [graph.roles.apiServer])]
    .flatMap((name) => find(graph, "credential", name) ?? [])
    .filter(({ certificate }) => detailsOf(certificate).usages.includes("server"));
  if (targets.length === 0) {
    throw new InputError("only a serving certificate has SANs, and none is selected", {
      fix: "name one, such as apiserver or etcd-server",
    });
  }
  return targets;
}

export function hasSan({ certificate }: Pick<Credential, "certificate">, san: San): boolean {
  return certificate.sans.some((each) => sameSan(each, san));
}

/** Whether a fault is only a name mismatch for a SAN that the user has removed. */
export function dialsRemoved({ name }: Link, { code }: LinkFault, removeSans: readonly San[]): boolean {
  return code === "name-mismatch" && name !== undefined && coversHost(removeSans, name);
}
