// The repairs that renewal makes without issuing a certificate.

import { canonicalBundle, missingFrom } from "../trust/bundle.ts";
import { linkFaults } from "../trust/links.ts";
import { allOf, type Credential, find, type Material, sameContent, type TrustGraph } from "../trust/model.ts";
import { timeFault } from "../x509/verify.ts";
import { credentialDueAt } from "./lifetime.ts";
import { chainFor, copyFrom, usableKey } from "./reissue.ts";

export interface Repair {
  readonly material: Material;
  readonly reason: string;
}

/** `graph` holds the renewed credentials already. `names` is the user's selection, or undefined for all. */
export function repairsFor(graph: TrustGraph, names: ReadonlySet<string> | undefined, now: Date): Repair[] {
  const inScope = allOf(graph, "credential").filter(
    ({ name, copyOf = name }) => !names || names.has(name) || names.has(copyOf),
  );
  const paths = new Set(inScope.map(({ location }) => location.path));
  const repairs = [
    ...inScope.flatMap(
      (each) => staleCopy(graph, each, names !== undefined, now) ?? strippedChain(graph, each, now) ?? [],
    ),
    ...staleBundles(graph, now).filter(({ material }) => !names || paths.has(material.location.path)),
  ];
  return [...new Map(repairs.map((repair) => [repair.material.name, repair])).values()];
}

function staleCopy(graph: TrustGraph, copy: Credential, named: boolean, now: Date): Repair | undefined {
  const source = find(graph, "credential", copy.copyOf);
  if (!source || !usableKey(source) || timeFault(source.certificate, now)) return undefined;
  const material = copyFrom(copy, source);
  if (source.renewer !== "kubelet") {
    return sameContent(material, copy) ? undefined : { material, reason: `it is a copy of ${source.name}` };
  }
  const fault = timeFault(copy.certificate, now);
  if (!named && !fault && now < credentialDueAt(graph, copy)) return undefined;
  const state = fault?.code === "expired" ? "an expired certificate" : "a certificate";
  return { material, reason: `it embedded ${state} of its own, and now refers to ${source.location.path}` };
}

/** kubeadm's renewal drops the cross-signed CA that a server sends for clients of the earlier CA. */
export function strippedChain(graph: TrustGraph, credential: Credential, now: Date): Repair | undefined {
  const authority = find(graph, "authority", credential.authority);
  const { certificate, renewer } = credential;
  if (!authority?.crossSigned || renewer !== "kubetrust" || !certificate.isSignedBy(authority.certificate))
    return undefined;
  const chain = chainFor(certificate, credential.chain, authority, now);
  if (missingFrom(credential.chain, chain).length === 0) return undefined;
  return { material: { ...credential, chain }, reason: `its chain lacked the cross-signed ${authority.name}` };
}

/** Adds the current CA to each kubeconfig that embeds only an earlier CA, or an earlier certificate of this one. */
function staleBundles(graph: TrustGraph, now: Date): Repair[] {
  return graph.links.flatMap((link): Repair[] => {
    const [bundle, served] = [find(graph, "bundle", link.bundle), find(graph, "credential", link.credential)];
    const authority = find(graph, "authority", served?.authority);
    if (link.usage !== "server" || bundle?.location.entry === undefined || !served || !authority) return [];
    const current = authority.certificate;
    if (!served.certificate.isSignedBy(current) || missingFrom(bundle.certificates, [current]).length === 0) return [];
    const isStale = linkFaults(graph, link, now).some(
      ({ code, certificate }) => code === "unknown-authority" || (certificate?.isCA && timeFault(certificate, now)),
    );
    if (!isStale || timeFault(current, now)) return [];
    const certificates = canonicalBundle([current, ...bundle.certificates]);
    return [
      {
        material: { ...bundle, certificates },
        reason: `it embedded an earlier CA, and not the current ${authority.name}`,
      },
    ];
  });
}
