// A key in the transit engine of Vault or OpenBao.
import { createPublicKey, type KeyObject } from "node:crypto";
import { printable } from "../../../core/base/text.ts";
import { isMapping, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { type KeyType, keyId } from "../../../core/x509/key.ts";
import { SignerError } from "../../../core/x509/signer.ts";
import { type Backend, type SignHash, wrongKey } from "../backend.ts";
import type { VaultUri } from "../uri.ts";
import { callVault } from "./client.ts";
import { readVaultSettings } from "./settings.ts";
import { renewToken } from "./token.ts";

interface KeyVersion {
  readonly version: number;
  readonly publicKey: KeyObject;
}

export function transitKey({ text: uri, mount, key }: VaultUri): Backend {
  const settings = readVaultSettings();
  const call = (action: string, body?: object): Promise<unknown> =>
    callVault(uri, settings, [...mount, action, key].join("/"), body);
  // Vault's own commands name a key MOUNT/keys/KEY. A mount may end in "keys" too, so that is said only after a refusal.
  const explainApiPath = (error: unknown): never => {
    const isRefusal = error instanceof SignerError && ["forbidden", "missing-key"].includes(error.reason);
    if (!isRefusal || mount.length < 2 || mount.at(-1) !== "keys") throw error;
    const meant = `vault://${[...mount.slice(0, -1), key].join("/")}`;
    throw new SignerError(uri, error.reason, error.detail, {
      fix: `leave "keys" out of the URI, as in ${meant}; or ${error.fix}`,
    });
  };
  const readVersions = async (): Promise<KeyVersion[] | undefined> => {
    const answer = await call("keys").catch(explainApiPath);
    return answer === undefined ? undefined : versionsOf(uri, answer);
  };
  return {
    async locate(publicKey: KeyObject): Promise<SignHash> {
      const versions = await readVersions();
      if (!versions) {
        throw new SignerError(uri, "missing-key", `the engine at ${mount.join("/")} has no key named ${key}`, {
          fix: `check the name with: vault list ${mount.join("/")}/keys`,
        });
      }
      const matching = versions.find((each) => keyId(each.publicKey) === keyId(publicKey));
      if (!matching) throw wrongKey(uri, publicKey);
      return async (hash, digest) => {
        const answer = await call("sign", {
          input: hash.toString("base64"),
          prehashed: true,
          hash_algorithm: digest.replace("sha", "sha2-"),
          key_version: matching.version,
          // The default for RSA is PSS.
          signature_algorithm: "pkcs1v15",
          marshaling_algorithm: "asn1",
        });
        const signature = /^\w+:v\d+:(.+)$/.exec(stringAt(answer, "data", "signature") ?? "")?.[1];
        if (!signature) throw new SignerError(uri, "failed", "its answer holds no signature");
        return Buffer.from(signature, "base64");
      };
    },
    readPublicKey: async () => (await readVersions())?.[0]?.publicKey,
    async create(type: KeyType): Promise<void> {
      await call("keys", { type: type.toLowerCase(), exportable: false });
    },
    renewToken: () => renewToken(uri, settings),
  };
}

/** The newest is first. */
function versionsOf(uri: string, answer: unknown): KeyVersion[] {
  const [type, keys] = [stringAt(answer, "data", "type"), valueAt(answer, "data", "keys")];
  const notTransit = (): SignerError =>
    new SignerError(uri, "failed", "its answer does not describe a key of the transit engine", {
      fix: "check VAULT_ADDR, and the mount in the URI",
    });
  if (!type || !isMapping(keys)) throw notTransit();
  if (!/^(rsa|ecdsa)-/.test(type)) {
    throw new SignerError(uri, "wrong-key", `its key has the type ${printable(type.slice(0, 40))}`, {
      fix: "a CA needs a key of an rsa or ecdsa type, such as ecdsa-p256",
    });
  }
  try {
    return Object.entries(keys)
      .map(([version, entry]) => ({
        version: Number(version),
        publicKey: createPublicKey(stringAt(entry, "public_key") ?? ""),
      }))
      .sort((a, b) => b.version - a.version);
  } catch {
    throw notTransit();
  }
}
