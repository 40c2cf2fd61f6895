// Reads a CARotation's `newCAs`, and holds them against this node's own settings.
import { InputError } from "../../../core/base/errors.ts";
import { find } from "../../../core/trust/model.ts";
import { parseCertificates } from "../../../core/x509/certificate.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import type { RotationSpec } from "../cluster/resources.ts";
import { UntrustedMessage } from "../cluster/sealing.ts";
import { isAllowedKey } from "../keys/allowed.ts";
import { IN_FILE, unplacedKeyError } from "../keys/new-keys.ts";
import type { NewCa } from "../node/start.ts";
import type { Rotation } from "../plan/model.ts";

const allowFix = (what: string): string => `if that is intended, give its agent --allow-signer ${what}`;

/** The new CAs that the spec describes, by name. Throws if this node does not allow them. No signer is contacted. */
export function newCasOf(node: NodeGraph, spec: RotationSpec, allowed: readonly string[]): Record<string, NewCa> {
  const newCas: Record<string, NewCa> = {};
  for (const { name, keyURI, certificate } of spec.newCAs ?? []) {
    // A certificate without a URI has its key in a file, which the node must allow like any other place.
    const keyUri = keyURI?.trim() ?? IN_FILE;
    const isInFileAlready = keyUri === IN_FILE && !find(node, "authority", name)?.signer;
    if (!isInFileAlready && !isAllowedKey(keyUri, allowed)) {
      const place = keyUri === IN_FILE ? "a key file for" : "the keyURI of";
      throw new InputError(`its settings do not allow ${place} ${name} in spec.newCAs`, {
        fix: allowFix(keyUri === IN_FILE ? IN_FILE : "with that URI"),
      });
    }
    const source = `the certificate of ${name} in spec.newCAs`;
    const brought =
      certificate === undefined ? undefined : { source, certificates: parseCertificates(certificate, source) };
    newCas[name] = { keyUri, brought };
  }
  for (const name of spec.targets) {
    const authority = find(node, "authority", name);
    if (!authority?.signer || newCas[name]) continue;
    throw unplacedKeyError(authority, `set spec.abort, and make a CARotation whose newCAs has a keyURI for ${name}`);
  }
  return newCas;
}

/** Throws if the keys that another node has sent are in a place that this node does not allow. */
export function requireAllowedKeys(node: NodeGraph, { authorities }: Rotation, allowed: readonly string[]): void {
  for (const { name, old, next } of authorities) {
    const own = find(node, "authority", name)?.signer;
    const places = [old.signer?.uri, next.signer?.uri ?? (own && next.key && IN_FILE)];
    const refused = places.find((place) => place && place !== own?.uri && !isAllowedKey(place, allowed));
    if (!refused) continue;
    throw new UntrustedMessage(`its settings do not allow the key of ${name} that it was sent, in ${refused}`, {
      fix: allowFix("with that"),
    });
  }
}
