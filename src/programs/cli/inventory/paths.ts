import { InputError } from "../../../core/base/errors.ts";
import { factsOf } from "../../../features/inventory/node.ts";
import { PathScan } from "../../../features/inventory/paths.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { formatTable, type OutputFormat, printNotice, printResult } from "../output/terminal.ts";
import { formatDate, residualCell } from "../output/times.ts";

/** Runs `status PATH…`, which lists the certificates in order of expiry. */
export function runPathStatus(
  paths: readonly string[],
  { root, output }: { readonly root: string; readonly output: OutputFormat },
): void {
  const scan = new PathScan(new NodeFiles(root));
  for (const path of paths) scan.add(path);
  const { errors } = scan;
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
  printResult(output, { apiVersion: "kubetrust.dev/v1alpha1", kind: "FileStatus", certificates, errors }, () =>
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
  for (const error of errors) printNotice(error);
  if (errors.length > 0) process.exitCode = 1;
}
