// needs: control-plane, helm
// takes: 40s
// run by: test:long
// The controller and the renewer with a pod's ServiceAccount folder, whose files change under them.
import assert from "node:assert/strict";
import { mkdirSync, renameSync, writeFileSync } from "node:fs";
import { after, test } from "node:test";
import { installChart } from "../harness/chart.ts";
import { API_ONLY, createNode, ok, scratch, spawnKubetrust, startControlPlane, until } from "../harness/lab.ts";
import { makeAuthority } from "../harness/pki.ts";

const FOLDER = "/run/secrets/kubernetes.io/serviceaccount";
const node = await createNode();
const plane = await startControlPlane(node, { components: API_ONLY });
after(() => plane.stop());
const chart = await installChart(node);

function mount(name: string, content: string): void {
  mkdirSync(FOLDER, { recursive: true });
  writeFileSync(`${FOLDER}/.new`, content);
  renameSync(`${FOLDER}/.new`, `${FOLDER}/${name}`);
}

async function startPod(args: string[], limit: string) {
  const env = {
    HOME: scratch(),
    KUBECONFIG: undefined,
    KUBERNETES_SERVICE_HOST: node.address,
    KUBERNETES_SERVICE_PORT: "6443",
  };
  const process = spawnKubetrust([...args, "--listen=127.0.0.1:0", `--outage-limit=${limit}`], { env });
  after(() => process.stop());
  const [, port] = await process.printed(/"port":(\d+)/);
  const probe = async (path: string): Promise<string> => {
    const response = await fetch(`http://127.0.0.1:${port}${path}`);
    return `${response.status} ${await response.text()}`;
  };
  return { probe, answers: (path: string, text: RegExp) => until(async () => text.test(await probe(path)), `${text}`) };
}

test("they are unhealthy only past the limit, and recover with a new ca.crt and a new token", async () => {
  mount("ca.crt", makeAuthority("earlier").certificate.pem);
  mount("token", "of-an-earlier-key");
  mount("namespace", "kubetrust");
  const controller = chart.pod.containers[0].args;
  const renewer = ["webhook", "ensure", "--watch", "--service=hook"];
  const patient = [await startPod(controller, "1h"), await startPod(renewer, "1h")];
  const strict = [await startPod(controller, "1s"), await startPod(renewer, "1s")];
  for (const pod of strict) await pod.answers("/healthz", /^503 cut off from the API server for .*certificate/);

  mount("ca.crt", node.read("/etc/kubernetes/pki/ca.crt"));
  for (const pod of strict) await pod.answers("/healthz", /^503 cut off .*HTTP 401/);
  for (const pod of patient) assert.equal(await pod.probe("/healthz"), "200 ok\n");

  mount("token", await ok(node.kubectl(["create", "token", chart.pod.serviceAccountName, "-n", "kubetrust"])));
  for (const pod of strict) await pod.answers("/healthz", /^200/);
  for (const pod of strict) await pod.answers("/readyz", /^200/);
});
