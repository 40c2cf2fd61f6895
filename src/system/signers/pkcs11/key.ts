// A key on a PKCS#11 token. pkcs11-tool matches a token's label by its start, may ignore a key's label, and takes the
// first match. So the token and the key are chosen here, from its listings, and it is given their ids.
import { createPublicKey, type KeyObject, randomBytes } from "node:crypto";
import { count, printable } from "../../../core/base/text.ts";
import { element, elementsOf, objectId, sequence, TAGS } from "../../../core/x509/der.ts";
import type { KeyType } from "../../../core/x509/key.ts";
import { type Digest, SignerError } from "../../../core/x509/signer.ts";
import { type Backend, type SignHash, wrongKey } from "../backend.ts";
import type { Pkcs11Uri } from "../uri.ts";
import { type KeyEntry, parseKeys, type Token } from "./listing.ts";
import { runLoggedIn } from "./login.ts";
import { findToken, listed } from "./token.ts";

const DIGESTS: Readonly<Record<Digest, string>> = {
  sha256: "2.16.840.1.101.3.4.2.1",
  sha384: "2.16.840.1.101.3.4.2.2",
  sha512: "2.16.840.1.101.3.4.2.3",
};

const KEY_TYPES: Readonly<Record<KeyType, string>> = {
  "RSA-2048": "rsa:2048",
  "RSA-3072": "rsa:3072",
  "RSA-4096": "rsa:4096",
  "ECDSA-P256": "EC:prime256v1",
  "ECDSA-P384": "EC:secp384r1",
};

interface Search {
  readonly token: Token;
  readonly keys: readonly KeyEntry[];
  readonly found: KeyEntry | undefined;
}

export function tokenKey(uri: Pkcs11Uri): Backend {
  return {
    async locate(publicKey: KeyObject): Promise<SignHash> {
      const { token, keys, found } = await search(uri);
      if (!found) {
        const labels = keys.filter(({ half }) => half === "private").map(({ label }) => label);
        throw new SignerError(uri.text, "missing-key", `the token "${printable(token.token)}" has no such key`, {
          fix: labels.length > 0 ? `check object and id; its keys are ${listed(labels)}` : "create or import the key",
        });
      }
      const isRsa = publicKey.asymmetricKeyType === "rsa";
      if (found.algorithm !== (isRsa ? "RSA" : "EC")) throw wrongKey(uri.text, publicKey);
      const mechanism = isRsa ? ["RSA-PKCS"] : ["ECDSA", "--signature-format", "openssl"];
      const args = ["--sign", ...idOf(found), "--mechanism", ...mechanism];
      return (hash, digest) => runLoggedIn(uri, token, args, isRsa ? digestInfo(hash, digest) : hash);
    },
    async readPublicKey(): Promise<KeyObject | undefined> {
      const { token, keys, found } = await search(uri);
      return found && (await publicKeyOf(uri, token, keys, found));
    },
    async create(type: KeyType): Promise<void> {
      const { token, keys } = await search(uri);
      const id = uri.id ?? randomBytes(16).toString("hex");
      if (keys.some((each) => each.id === id || (uri.label !== undefined && each.label === uri.label))) {
        throw new SignerError(uri.text, "failed", "another object on the token has that label or id", {
          fix: "give the new key a label and an id of its own",
        });
      }
      const label = uri.label === undefined ? [] : ["--label", uri.label];
      const args = ["--keypairgen", "--key-type", KEY_TYPES[type], "--usage-sign", "--id", id, ...label];
      await runLoggedIn(uri, token, args);
    },
  };
}

function idOf({ id }: KeyEntry): string[] {
  return id === "" ? [] : ["--id", id];
}

/** What PKCS#1 v1.5 signs. */
function digestInfo(hash: Buffer, digest: Digest): Buffer {
  return sequence(sequence(objectId(DIGESTS[digest]), element(TAGS.null)), element(TAGS.octets, hash));
}

async function search(uri: Pkcs11Uri): Promise<Search> {
  const token = await findToken(uri);
  const keys = parseKeys((await runLoggedIn(uri, token, ["--list-objects"])).toString());
  const secret = keys.filter(({ half }) => half === "private");
  const [found, ...others] = secret.filter(({ label, id }) => (uri.label ?? label) === label && (uri.id ?? id) === id);
  if (found && others.length > 0) {
    const ids = [found, ...others].map(({ id }) => id.replace(/../g, "%$&"));
    throw new SignerError(uri.text, "settings", `${count(ids.length, "key")} on the token match it`, {
      fix: `add id= to the URI, with one of ${listed(ids)}`,
    });
  }
  if (found && secret.some((each) => each !== found && (found.id === "" || each.id === found.id))) {
    throw new SignerError(uri.text, "settings", "the key has no id of its own, and pkcs11-tool finds a key by its id", {
      fix: "give it a CKA_ID that no other key on the token has",
    });
  }
  return { token, keys, found };
}

async function publicKeyOf(uri: Pkcs11Uri, token: Token, keys: readonly KeyEntry[], of: KeyEntry): Promise<KeyObject> {
  const [entry, ...others] = keys.filter(({ half, id }) => half === "public" && id === of.id);
  if (!entry || others.length > 0) {
    throw new SignerError(uri.text, "settings", "the token does not have exactly one public key with the key's id", {
      fix: "store the public half on the token too, with: pkcs11-tool --write-object FILE --type pubkey --id ID",
    });
  }
  const der = entry.point
    ? undefined
    : await runLoggedIn(uri, token, ["--read-object", "--type", "pubkey", ...idOf(entry), "--label", entry.label]);
  try {
    return createPublicKey({ key: der ?? ecKeyInfo(entry), format: "der", type: "spki" });
  } catch {
    throw new SignerError(uri.text, "wrong-key", "its key is neither an RSA nor an ECDSA key");
  }
}

/** The listing has all of an EC key, and OpenSC 0.23 can't export one on every curve. */
function ecKeyInfo({ point = "", curve = "" }: KeyEntry): Buffer {
  const [octets] = elementsOf(Buffer.from(point, "hex"));
  return sequence(
    sequence(objectId("1.2.840.10045.2.1"), Buffer.from(curve, "hex")),
    element(TAGS.bits, Buffer.of(0), octets?.content ?? Buffer.alloc(0)),
  );
}
