// Opens keys that are in a signer. Nothing is contacted until a signature or a key is asked for.
import { hash, type KeyObject, verify } from "node:crypto";
import { InputError, KubetrustError } from "../../core/base/errors.ts";
import { type KeyType, publicHalf } from "../../core/x509/key.ts";
import { type Digest, type Signer, SignerError } from "../../core/x509/signer.ts";
import { noteChange, notePossibleChange } from "../host/run-record.ts";
import { type Backend, type SignHash, type TokenLife, wrongKey } from "./backend.ts";
import { type KeyUri, parseKeyUri } from "./uri.ts";

function parsed(uri: KeyUri | string): KeyUri {
  return typeof uri === "string" ? parseKeyUri(uri) : uri;
}

/** A back end is loaded on demand. A fault in its settings, such as an unreadable file, is a failure of the signer. */
async function withBackend<T>(uri: KeyUri, use: (backend: Backend) => Promise<T>): Promise<T> {
  try {
    if (uri.kind === "vault") return await use((await import("./vault/transit.ts")).transitKey(uri));
    return await use((await import("./pkcs11/key.ts")).tokenKey(uri));
  } catch (error) {
    throw error instanceof InputError ? new SignerError(uri.text, "settings", error.message, error) : error;
  }
}

/**
 * Signatures that are asked for together are made in turn, after one search for the key. The first failure is also the
 * answer to those that wait, so a plan waits for one time limit and logs in wrongly once.
 */
class RemoteSigner implements Signer {
  readonly publicKey: KeyObject;
  readonly uri: string;
  readonly #key: KeyUri;
  #run: { readonly signHash: Promise<SignHash>; last: Promise<unknown> } | undefined;

  constructor(key: KeyUri, publicKey: KeyObject) {
    this.publicKey = publicKey;
    this.uri = key.text;
    this.#key = key;
  }

  async sign(data: Uint8Array, digest: Digest): Promise<Uint8Array> {
    this.#run ??= {
      signHash: withBackend(this.#key, (backend) => backend.locate(this.publicKey)),
      last: Promise.resolve(),
    };
    const run = this.#run;
    const signing = Promise.all([run.signHash, run.last]).then(async ([signHash]) => {
      const signature = await withBackend(this.#key, () => signHash(hash(digest, data, "buffer"), digest));
      if (!verify(digest, data, this.publicKey, signature)) throw wrongKey(this.uri, this.publicKey);
      return signature;
    });
    run.last = signing;
    try {
      return await signing;
    } finally {
      if (run.last === signing) this.#run = undefined;
    }
  }
}

/** The signer for the private half of `publicKey`. It verifies each signature, and fails with a `SignerError`. */
export function openSigner(uri: KeyUri | string, publicKey: KeyObject): Signer {
  return new RemoteSigner(parsed(uri), publicHalf(publicKey));
}

/** The public key at a URI, or undefined if the signer says that it has none. For Vault, it is the latest version. */
export function readPublicKey(uri: KeyUri | string): Promise<KeyObject | undefined> {
  return withBackend(parsed(uri), (backend) => backend.readPublicKey());
}

/** Renews the access token of the signer at a URI. The result is undefined if nothing there expires. */
export function renewSignerToken(uri: string): Promise<TokenLife | undefined> {
  return withBackend(parsed(uri), async (backend) => backend.renewToken?.());
}

/** Makes a key that can't be exported, and returns its public half. It throws if the URI names a key already. */
export function createKey(uri: KeyUri | string, type: KeyType): Promise<KeyObject> {
  const key = parsed(uri);
  return withBackend(key, async (backend) => {
    if (await backend.readPublicKey()) {
      throw new KubetrustError(`cannot create ${key.text}: that key exists already`, {
        fix: "give the new key another name",
        failure: "refused",
      });
    }
    notePossibleChange();
    await backend.create(type);
    noteChange();
    const created = await backend.readPublicKey();
    if (!created) throw new SignerError(key.text, "missing-key", "the key that it has just made can't be found");
    return created;
  });
}
