// The chart on machines, where its pods really run.
import { join } from "node:path";
import { program, repository } from "../context.ts";
import { ok } from "../process.ts";
import type { MachineCluster } from "./cluster.ts";
import { IMAGE, kubetrustImage } from "./product.ts";

/** Installs or upgrades the release `kubetrust` from a checkout, with that checkout's image, and waits for its pods. */
export async function deployChart(
  cluster: MachineCluster,
  verb: "install" | "upgrade",
  values: string[],
  checkout = repository,
): Promise<void> {
  const tag = checkout === repository ? "current" : "released";
  const archive = kubetrustImage(tag, checkout);
  await Promise.all(cluster.machines.map((machine) => machine.importImages(archive)));
  const sets = [`image.repository=${IMAGE}`, `image.tag=${tag}`, "controller.replicas=1", ...values];
  const release = ["kubetrust", join(checkout, "deploy/chart"), "--namespace=kubetrust", "--create-namespace"];
  await ok(cluster.run([program("helm"), verb, ...release, ...sets.map((each) => `--set=${each}`)]));
  await cluster.until(async () => {
    const { items } = await cluster.get("/api/v1/namespaces/kubetrust/pods");
    return items.length > 0 && items.every(({ spec }) => spec.containers[0].image === `${IMAGE}:${tag}`);
  }, `the pods of the ${tag} image`);
  await cluster.ready();
}
