// The private keys that can be read on a machine's disk.
import { createPublicKey, type KeyObject } from "node:crypto";
import { keyId } from "../../../src/core/x509/key.ts";
import type { Machine } from "./machine.ts";

// Programs and images are left out. The second pattern is how a PEM file begins under base64.
const FILES_WITH_KEYS = `
  find / -xdev \\( -path /usr -o -path /var/lib/containerd \\) -prune -o -type f -print0 |
    { xargs -0 grep -laF -e 'PRIVATE KEY' -e LS0tLS1CRUdJTi || true; }`;

const PEM_KEY = /-----BEGIN ((?:RSA |EC )?PRIVATE KEY)-----[\w+/=\s]+-----END \1-----/g;

/** The keys in a text, also where they are in a JSON string or under base64, as in a kubeconfig. */
function keysIn(text: string): KeyObject[] {
  const decoded = (text.match(/[\w+/]{200,}/g) ?? []).map((run) => Buffer.from(run, "base64").toString());
  const blocks = [text, ...decoded].flatMap((each) => each.replaceAll("\\n", "\n").match(PEM_KEY) ?? []);
  return blocks.map((pem) => createPublicKey(pem));
}

/** The files of `machine` that hold the private half of one of these keys. */
export async function filesWithKeyOf(machine: Machine, publicKeys: KeyObject[]): Promise<string[]> {
  const wanted = new Set(publicKeys.map((key) => keyId(key)));
  const found: string[] = [];
  for (const path of (await machine.sh(FILES_WITH_KEYS)).split("\n").filter(Boolean)) {
    // etcd's files are large and binary, so only their text is fetched.
    const text = await machine.sh('tr -cd "[:print:]\\n" <"$1"', path);
    if (keysIn(text).some((key) => wanted.has(keyId(key)))) found.push(path);
  }
  return found.sort();
}
