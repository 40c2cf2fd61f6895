// needs: machines
// takes: 500s
import assert from "node:assert/strict";
import { parse } from "yaml";
import { clusterYaml, ignitionFiles, keyPem, pem } from "../bootstrap/fixture.ts";
import { corporate, NAME, PKI, trustedBy } from "../doctor/fixtures.ts";
import { runGuide } from "../harness/guide.ts";
import { ADMIN_CONF } from "../harness/machines/cluster.ts";
import { installKubetrust } from "../harness/machines/product.ts";
import { assertHealthy, scenario } from "../harness/machines/scenario.ts";
import { assertLogsWork, startWitnesses } from "../harness/machines/witnesses.ts";
import { ok } from "../harness/process.ts";
import { servedCertificate } from "../harness/request.ts";

const BOOTSTRAP = "/etc/kubernetes/bootstrap-kubelet.conf";
const KUBELET_CLIENT = "/var/lib/kubelet/pki/kubelet-client-current.pem";
/** Where a HyperShift worker has the kubelet's kubeconfig. The unit mends it too. */
const HOSTED = "/var/lib/kubelet/kubeconfig";
const BOTH = ["CN=kubernetes", "CN=Corp Root CA"];

scenario("a worker bootstraps through a named certificate from a corporate CA", {}, async (cluster, step) => {
  const controlPlane = cluster.first;
  const [worker] = await Promise.all([cluster.bootBlank("w1"), installKubetrust(controlPlane)]);
  for (const each of [controlPlane, worker]) await each.sh(`sed -i 's/ cp1$/ cp1 ${NAME}/' /etc/hosts`);

  const { root, issuing, leaf } = corporate();
  await step("the API server gets a named certificate", async () => {
    await controlPlane.write(`${PKI}/named.crt`, pem(leaf, issuing, root), "644");
    await controlPlane.write(`${PKI}/named.key`, keyPem(leaf));
    await controlPlane.sh(`
      cd /etc/kubernetes
      sed '/- --tls-cert-file=/a\\    - --tls-sni-cert-key=${PKI}/named.crt,${PKI}/named.key' manifests/kube-apiserver.yaml >edited
      mv edited manifests/kube-apiserver.yaml`);
    const issuer = async () => (await servedCertificate(controlPlane.address, 6443, NAME)).issuer;
    await cluster.until(async () => (await issuer()) === "CN=Corp Issuing CA", "the named certificate");
  });
  const witnesses = await step("the pods start", () => cluster.ready().then(() => startWitnesses(cluster)));

  await runGuide("docs/guides/hosted-control-plane.md", {
    node: controlPlane,
    only: ({ heading }) => heading === "On the control plane: create the kubeconfigs",
    env: { KUBECONFIG: ADMIN_CONF },
  });
  const created = await controlPlane.read("/root/bootstrap.kubeconfig");
  const ca = await controlPlane.read(`${PKI}/ca.crt`);
  const lacking = created.replace(/(certificate-authority-data: ).*/, `$1${btoa(ca)}`);
  const reach = (kubeconfig: string) => worker.run(["kubectl", "--kubeconfig", kubeconfig, "get", "--raw", "/api"]);

  const stdin = clusterYaml({
    endpoint: NAME,
    namedCertificates: [`${PKI}/named.crt`],
    cas: { root: `${PKI}/ca.crt`, kube: false },
    kubelet: { kubeconfigPath: BOOTSTRAP },
  });
  const rendered = await ok(
    controlPlane.kubetrust(["bootstrap", "render", "-f", "-", "--format", "nodepool"], { stdin }),
  );
  const { config } = parse(parse(rendered).data.config).spec;
  const [unit] = config.systemd.units;

  // What Ignition and the machine's image would have put there before the first boot.
  await worker.sh("systemctl stop kubelet");
  for (const [path, text] of Object.entries(ignitionFiles(config))) await worker.write(path, text, "755");
  await worker.write(`/etc/systemd/system/${unit.name}`, unit.contents, "644");
  await worker.write("/var/lib/kubelet/config.yaml", await controlPlane.read("/var/lib/kubelet/config.yaml"));
  await worker.write(`${PKI}/ca.crt`, ca, "644");
  await worker.write(BOOTSTRAP, created);
  await worker.write(HOSTED, lacking);
  await worker.sh('systemctl enable "$1"', unit.name);
  assert.match((await reach(HOSTED)).stderr, /certificate signed by unknown authority/);
  await worker.shutDown();

  await step("the worker boots and becomes Ready", async () => {
    cluster.machines.push(await worker.boot());
    await cluster.ready();
  });
  const kubeletConf = await worker.read("/etc/kubernetes/kubelet.conf");
  assert.deepEqual(
    [parse(kubeletConf).clusters[0].cluster.server, trustedBy(kubeletConf)],
    [`https://${NAME}:6443`, BOTH],
  );
  assert.equal(await worker.read(BOOTSTRAP), created);
  assert.deepEqual(trustedBy(await worker.read(HOSTED)), BOTH);
  await ok(reach(HOSTED));

  await step("the kubelet bootstraps again, from a kubeconfig that the unit must mend first", async () => {
    await worker.sh(`systemctl stop kubelet; rm /etc/kubernetes/kubelet.conf ${KUBELET_CLIENT}`);
    await worker.write(BOOTSTRAP, lacking);
    await worker.sh("systemctl start kubelet");
    await cluster.until(() => worker.sh(`test -e ${KUBELET_CLIENT}`).then(() => true), "a new client certificate");
    assert.deepEqual(trustedBy(await worker.read("/etc/kubernetes/kubelet.conf")), BOTH);
  });

  await step("the witnesses", () => witnesses.assertUnharmed());
  await assertLogsWork(cluster);
  await assertHealthy(controlPlane, "bundle-drift");
});
