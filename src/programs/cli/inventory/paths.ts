import { InputError } from "../../../core/base/errors.ts";
import { looksLikeReference } from "../../../core/base/text.ts";
import { factsOf } from "../../../features/inventory/node.ts";
import { PathScan } from "../../../features/inventory/paths.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { contentsOf, parseReference, readSource, resourceOf } from "../../../system/kube/sources.ts";
import { type ClusterOptions, openCluster } from "../options/cluster.ts";
import { failOnErrors, printResult } from "../output/result.ts";
import { formatTable, type OutputFormat, printNotice, warn } from "../output/terminal.ts";
import { formatDate, residualCell } from "../output/times.ts";

async function addObjects(scan: PathScan, sources: readonly string[], options: ClusterOptions): Promise<void> {
  const references = sources.flatMap((each) => parseReference(each) ?? []);
  if (references.length === 0) return;
  const { client } = await openCluster(options);
  try {
    for (const reference of references) {
      const { kind, namespace, name, key } = reference;
      const where = `${kind}:${namespace}/${name}`;
      if (key !== undefined) {
        const { source, bytes } = await readSource(`${where}:${key}`, [], { client });
        scan.addFields(new Map([[source, bytes]]), true);
        continue;
      }
      const object = await client.get(resourceOf(reference), reference);
      if (!object) throw new InputError(`${where} does not exist`);
      const fields = [...contentsOf(reference, object)].filter(([, bytes]) => bytes.length > 0);
      scan.addFields(new Map(fields.map(([field, bytes]) => [`${where}:${field}`, bytes])), false);
    }
  } finally {
    client.close();
  }
}

/** Runs `status PATH…`, which lists the certificates in order of expiry. */
export async function runPathStatus(
  paths: readonly string[],
  options: ClusterOptions & { readonly root: string; readonly output: OutputFormat },
): Promise<void> {
  const { root, output } = options;
  const scan = new PathScan(new NodeFiles(root));
  for (const path of paths.filter((each) => !looksLikeReference(each))) scan.add(path);
  await addObjects(scan, paths.filter(looksLikeReference), options);
  const { errors, warnings } = scan;
  if (scan.found.length + errors.length === 0)
    throw new InputError(`no certificate and no kubeconfig in ${paths.join(", ")}`);
  const found = scan.found.sort((a, b) => a.certificate.notAfter.getTime() - b.certificate.notAfter.getTime());
  const now = new Date();
  const certificates = (output === "table" ? [] : found).map(({ path, entry, certificate }) => ({
    path,
    entry: entry ?? null,
    isCA: certificate.isCA,
    ...factsOf(certificate, now),
  }));
  printResult(
    output,
    { apiVersion: "kubetrust.dev/v1alpha1", kind: "FileStatus", certificates, errors, warnings },
    () =>
      formatTable(
        ["FILE", "EXPIRES", "RESIDUAL TIME", "SUBJECT", "ISSUER"],
        found.map(({ path, entry, certificate: { notBefore, notAfter, subject, issuer } }) => [
          entry ? `${path} (${entry})` : path,
          formatDate(notAfter),
          residualCell(notBefore, notAfter, now, "green"),
          subject,
          issuer,
        ]),
      ),
  );
  for (const { message, fix } of warnings) warn(message, fix);
  for (const error of errors) printNotice(error);
  failOnErrors("findings", errors);
}
