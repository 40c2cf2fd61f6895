// Finds and signs a plan's unsigned certificates. Planners return these drafts so that a plan can be checked and shown
// without calling any signer.

import type { Material } from "../trust/model.ts";
import type { Step, Write } from "../trust/plan.ts";
import type { Certificate } from "../x509/certificate.ts";

function certificatesOf(material: Material): readonly Certificate[] {
  if (material.kind === "token-keys") return [];
  if (material.kind === "bundle") return material.certificates;
  return [material.certificate, ...material.chain, ...((material.kind === "authority" && material.crossSigned) || [])];
}

/** The certificates that these steps write, and that are not signed yet. */
export function draftsOf(steps: readonly Step[]): Certificate[] {
  const written = steps.flatMap((step) =>
    step.action === "write"
      ? [
          ...step.materials.flatMap(certificatesOf),
          ...(step.files ?? []).flatMap((file) => ("certificates" in file ? file.certificates : [])),
        ]
      : [],
  );
  return [...new Set(written)].filter(({ draft }) => draft !== undefined);
}

/**
 * Signs every draft that these steps write. Call it once the plan has passed its checks, and before the first write.
 */
export async function signDrafts(steps: readonly Step[]): Promise<void> {
  await Promise.all(draftsOf(steps).map((draft) => draft.sign()));
}

/** The same write, with a preview in the place of each draft. */
export function previewOfWrite(step: Write): Write {
  const previews = (certificates: readonly Certificate[]): Certificate[] => certificates.map((each) => each.preview());
  const materials = step.materials.map((material): Material => {
    if (material.kind === "token-keys") return material;
    if (material.kind === "bundle") return { ...material, certificates: previews(material.certificates) };
    return { ...material, certificate: material.certificate.preview(), chain: previews(material.chain) };
  });
  const files = (step.files ?? []).map((file) =>
    "certificates" in file ? { ...file, certificates: previews(file.certificates) } : file,
  );
  return { ...step, materials, files };
}
