// Judges a simulated cluster by its certificates and keys alone, with none of the code that it judges.
import { createPublicKey, X509Certificate } from "node:crypto";
import { FIRST_KEYS, LEAVES, type SimulatedNode } from "./nodes.ts";

function remembered<T>(compute: (key) => T): (key) => T {
  const known = new WeakMap();
  return (key) => (known.has(key) ? known : known.set(key, compute(key))).get(key);
}

const verifier = remembered((leaf) => {
  const certificate = new X509Certificate(leaf.der);
  return remembered((ca) => certificate.verify(ca.publicKey));
});
const publicHalf = remembered((key) =>
  (key.type === "private" ? createPublicKey(key) : key).export({ type: "spki", format: "pem" }),
);

/** Whether the trust store `store` of one graph accepts the credential, or token signing key, `shown` of another. */
function accepts(verifying, store: string, presenting, shown: string): boolean {
  const [trusted, presented] = [verifying.materials.get(store), presenting.materials.get(shown)];
  return trusted.keys
    ? trusted.keys.map(publicHalf).includes(publicHalf(presented.keys[0]))
    : trusted.certificates.some(verifier(presented.certificate));
}

/** Each credential of `from` that `to` checks, with the store that it checks it against. */
function linksBetween(from: SimulatedNode, to: SimulatedNode): string[][] {
  const kubelet = to.controlPlane ? [["kubelet-client", "ca.crt"]] : [];
  if (!from.controlPlane) return kubelet;
  if (!to.controlPlane) return [[LEAVES.ca, "ca.crt"]];
  return [...kubelet, ...Object.entries(LEAVES).map(([ca, leaf]) => [leaf, `${ca}.crt`]), ["sa.key", "sa.pub"]];
}

/** Until a node has restarted, each of its processes may hold the old content of a file or the new. */
export function brokenLink(from: SimulatedNode, to: SimulatedNode): string | undefined {
  for (const [shown, store] of linksBetween(from, to))
    for (const presenting of new Set([from.disk, from.loaded]))
      for (const verifying of new Set([to.disk, to.loaded]))
        if (!accepts(verifying, store, presenting, shown))
          return `${to.name}'s ${store} refuses ${from.name}'s ${shown}`;
  return undefined;
}

/** Why the node is not as "Rotated" or "Aborted" says, for a rotation of `targets`. */
export function untruth(node: SimulatedNode, verdict: string, targets: string[]): string | undefined {
  if (node.state) return `${node.name} is still at ${node.state.stage}`;
  if (node.loaded !== node.disk) return `${node.name} has not restarted`;
  const keysIn = ({ materials }, store: string) => {
    const { keys, certificates } = materials.get(store);
    return (keys ?? certificates.map(({ publicKey }) => publicKey)).map(publicHalf);
  };
  for (const target of node.controlPlane ? [...Object.keys(LEAVES), "sa"] : ["ca"]) {
    const store = target === "sa" ? "sa.pub" : `${target}.crt`;
    const [held, [first]] = [keysIn(node.disk, store), keysIn(FIRST_KEYS, store)];
    const isChanged = verdict === "Rotated" && targets.includes(target);
    if (held.length !== 1) return `${node.name}'s ${store} holds ${held.length} keys`;
    if ((held[0] !== first) !== isChanged) return `${node.name}'s ${store} holds the ${isChanged ? "old" : "new"} key`;
  }
  return undefined;
}
