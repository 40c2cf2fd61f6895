// needs: vault, softhsm
// takes: 15s
import assert from "node:assert/strict";
import { verify } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { describeKey, formatPrivateKey } from "../../src/core/x509/key.ts";
import { createKey, openSigner, readPublicKey } from "../../src/system/signers/signer.ts";
import { scratch } from "../harness/lab.ts";
import { newKey } from "../harness/pki.ts";
import { createToken, startVault } from "../harness/signers.ts";

const [vault, token] = await Promise.all([startVault(), createToken()]);
Object.assign(process.env, vault.env, token.env);
const data = Buffer.from("to be signed");

function keyFile(key) {
  const path = join(scratch(), "ca.key");
  writeFileSync(path, formatPrivateKey(key));
  return path;
}

for (const [name, uriOf, store] of [
  ["Vault", (key) => `vault://transit/${key}`, vault],
  ["SoftHSM", token.uri, token],
]) {
  test(`${name} makes keys that sign, and replaces none`, async () => {
    for (const [type, digest] of [
      ["RSA-2048", "sha256"],
      ["ECDSA-P256", "sha256"],
      ["ECDSA-P384", "sha384"],
    ]) {
      const uri = uriOf(type);
      assert.equal(await readPublicKey(uri), undefined);
      const key = await createKey(uri, type);
      assert.equal(describeKey(key), type);
      await assert.rejects(createKey(uri, type), /exists already/);
      assert.ok((await readPublicKey(uri)).equals(key));
      assert.ok(verify(digest, data, key, await openSigner(uri, key).sign(data, digest)));
    }
  });

  test(`${name} signs with an imported key, and with no other in its place`, async () => {
    const key = newKey();
    const uri = await store.importKey("imported", keyFile(key));
    assert.ok(verify("sha256", data, key, await openSigner(uri, key).sign(data, "sha256")));
    await assert.rejects(openSigner(uri, newKey()).sign(data, "sha256"), { reason: "wrong-key" });
    await assert.rejects(openSigner(uriOf("RSA-2048"), key).sign(data, "sha256"), { reason: "wrong-key" });
    await assert.rejects(openSigner(uriOf("absent"), key).sign(data, "sha256"), { reason: "missing-key" });
  });
}
