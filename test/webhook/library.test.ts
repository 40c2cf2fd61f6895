// needs: packed
// takes: 8s
import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { test } from "node:test";
import { compileAgainstPackage } from "../harness/consumer.ts";
import { ok, repository, run, scratch } from "../harness/lab.ts";

test("the shipped types are those of the source", async () => {
  await ok(run([process.execPath, join(repository, "scripts/api.mjs"), "--check"]));
});

test("a strict program compiles against the packed install, and start-up never blocks on a server that hangs", async (t) => {
  const silent = createServer((socket) => socket.resume());
  await once(silent.listen(0, "127.0.0.1"), "listening");
  t.after(() => silent.close());
  const kubeconfig = join(scratch(), "kubeconfig");
  const cluster = { server: `https://127.0.0.1:${silent.address().port}` };
  const contexts = [{ name: "c", context: { cluster: "c" } }];
  writeFileSync(kubeconfig, JSON.stringify({ "current-context": "c", clusters: [{ name: "c", cluster }], contexts }));

  const program = await compileAgainstPackage(`
    import { KubetrustError, keepWebhookCertificate, type WebhookCertificateOptions } from "kubetrust";

    const attempts: WebhookCertificateOptions[] = [
      { service: "hook", signal: AbortSignal.timeout(200) },
      { service: "hook", timeout: "1s" },
      // @ts-expect-error: a duration has a unit
      { service: "hook", validity: 90 },
    ];
    for (const options of attempts) {
      await keepWebhookCertificate(options).catch((error: Error) => {
        console.log(error instanceof KubetrustError ? \`\${error.code}: \${error.message}\` : error.name);
      });
    }`);
  // It ends by itself, so nothing was left running.
  assert.deepEqual(
    (await ok(run([process.execPath, program], { env: { KUBECONFIG: kubeconfig }, timeout: 25_000 }))).split("\n"),
    [
      "TimeoutError",
      `failed: no certificate for the Service default/hook after 1s: ${cluster.server} has not answered`,
      'bad-input: "90" is not a duration: it has no unit',
      "",
    ],
  );
});
