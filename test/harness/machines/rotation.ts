// A CARotation on machines.
import { progress } from "../progress.ts";
import type { MachineCluster } from "./cluster.ts";

/** Sets the spec of the cluster's one CARotation, and gives its status once it is in `state` at `stage`. */
export async function rotate(cluster: MachineCluster, spec: object, state: string, stage: string) {
  await cluster.apply({ apiVersion: "kubetrust.dev/v1alpha1", kind: "CARotation", metadata: { name: "cas" }, spec });
  return cluster.until(
    async () => {
      const { status } = await cluster.get("/apis/kubetrust.dev/v1alpha1/carotations/cas");
      const summary = `${status.state} ${status.stage} ${status.completed}: ${status.conditions[0].message}`;
      progress(summary.replace(/\d{2}:\d{2}\S*/g, ""));
      if (status.state !== state || status.stage !== stage) throw new Error(summary);
      return status;
    },
    `the rotation to be ${state} at ${stage}`,
    1_200_000,
  );
}
