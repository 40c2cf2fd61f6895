// Plans `repair key`, which puts back a signing key from a copy that the operator supplies.

import type { KeyObject } from "node:crypto";
import { InputError } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import { allOf, find } from "../../../core/trust/model.ts";
import { type FileWrite, type Plan, restartsFor } from "../../../core/trust/plan.ts";
import { formatPrivateKey, keyId, privateKeysIn } from "../../../core/x509/key.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { hashOf } from "../../../system/transaction/journal.ts";
import { readRotation } from "../../rotation/node/state.ts";
import { keyIdsOf } from "../../rotation/plan/anchors.ts";
import { STAGE_RULES } from "../../rotation/plan/model.ts";
import { TOKEN_KEY } from "../../rotation/plan/targets.ts";

/** A key file that no command can make again, since other machines and issued credentials depend on that very key. */
export interface SigningKey {
  /** A CA's name, or `sa`. */
  readonly name: string;
  readonly path: string;
  /** The file that holds its public half, and the keys that it could be. */
  readonly publicPath: string;
  readonly keyIds: readonly string[];
  /** The material whose readers must restart. */
  readonly material: string;
}

export function signingKeysOf(node: NodeGraph): SigningKey[] {
  const authorities = allOf(node, "authority").map(({ name, location, keyLocation, certificate }): SigningKey => {
    const stored = allOf(node, "bundle").find((each) => each.location.path === location.path)?.certificates;
    const keyIds = (stored ?? [certificate]).map((each) => each.keyId);
    return { name, path: keyLocation.path, publicPath: location.path, keyIds, material: name };
  });
  const link = node.links.find(({ usage }) => usage === "token");
  const accepted = find(node, "token-keys", link?.bundle);
  const signer =
    link && (node.materials.get(link.credential) ?? node.damage.find(({ name }) => name === link.credential));
  if (!accepted || !signer) return authorities;
  const [path, publicPath] = [signer.location.path, accepted.location.path];
  return [
    ...authorities,
    { name: TOKEN_KEY, path, publicPath, keyIds: accepted.keys.map(keyId), material: signer.name },
  ];
}

export function planKey(node: NodeGraph, name: string, key: KeyObject, source: string): Plan {
  const all = signingKeysOf(node);
  const target = all.find((each) => each.name === name);
  if (!target) {
    const names = all.map((each) => each.name);
    if (name !== TOKEN_KEY && !node.layout.names.authorities.includes(name))
      throw new InputError(`"${name}" is neither the name of a CA nor ${TOKEN_KEY}`, { fix: suggestion(name, names) });
    throw new InputError(`this node has no certificate or public key of ${name} to check the key against`, {
      fix: `put back ${name === TOKEN_KEY ? "its public key" : "the CA's certificate"} first; see how with: kubetrust doctor`,
    });
  }
  const { path, publicPath, keyIds, material } = target;
  if (!keyIds.includes(keyId(key))) throw new InputError(`${source} is not the key of ${publicPath}`);
  const old = node.files.read(path);
  const [held] = privateKeysIn(old ?? "");
  if (held && keyId(held) === keyId(key)) return { steps: [] };
  if (held && keyIds.includes(keyId(held)))
    throw new InputError(
      `${path} already holds a key of ${publicPath}, and this command never replaces a matching key`,
    );
  requireSigner(node, keyId(key), source);
  const owner = [...allOf(node, "authority"), ...allOf(node, "credential")].find(
    ({ keyLocation, certificate }) => held && keyLocation.path === path && certificate.matchesKey(held),
  );
  if (owner) {
    throw new InputError(`${path} holds the key of ${owner.name}, which needs it`, {
      fix: "a component's flag names the wrong file; find it with: kubetrust doctor",
    });
  }
  // What does not belong here, or is encrypted, may be the only copy of a key that belongs elsewhere.
  const id = (held ? keyId(held) : hashOf(old))?.slice(0, 8);
  const aside: FileWrite[] = old?.length ? [{ path: `${path}.unmatched-${id}`, content: old }] : [];
  const files = [...aside, { path, content: formatPrivateKey(key) }];
  const reason = `it lacked the key of ${publicPath}`;
  // The controller-manager reloads its signing key, or is starting again and again for want of it.
  return { steps: [{ action: "write", materials: [], files, reason }, ...restartsFor(node, [material])] };
}

/** During a rotation both keys fit the public file, and a backup has the old one, which may even have leaked. */
function requireSigner(node: NodeGraph, id: string, source: string): void {
  const state = readRotation(node.files);
  if (!state) return;
  const { other } = STAGE_RULES[state.stage];
  if (!keyIdsOf(state.rotation, other).includes(id)) return;
  throw new InputError(
    `${source} is the ${other === "old" ? "old" : "new"} key of this node's rotation, and at ${state.stage} the other one signs`,
    { fix: "take the key from a control-plane node that is at the same stage; see: kubetrust rotate-ca --status" },
  );
}
