// Plans the `repair` commands, which are the fixes of `doctor` that no other command makes.

import { basename, dirname, join } from "node:path";
import { InputError } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import { allOf, type Material } from "../../../core/trust/model.ts";
import { type FileWrite, type Plan, restartsFor, type Step } from "../../../core/trust/plan.ts";
import type { ServerTrustInputs } from "../../../core/trust/server-trust.ts";
import { formatCertificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { parsePrivateKey } from "../../../core/x509/key.ts";
import { formatPem, parsePem, requireOnlyPem } from "../../../core/x509/pem.ts";
import { clientTrustOf, outsideAuthorities } from "../../../system/layouts/client-trust.ts";
import { clusterTrust } from "../../../system/layouts/cluster-trust.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { flagOf, pathOnNode, type StaticPod } from "../../../system/layouts/static-pod.ts";
import { mendingRestart, requireMovedKeyWorks } from "../../../system/node/request-signing.ts";

const MANAGER = "kube-controller-manager";

function required(node: NodeGraph, path: string | undefined): Buffer {
  const bytes = path === undefined ? undefined : node.files.read(path);
  if (!bytes) throw new InputError(`${path ?? "the signing key"} does not exist`);
  return bytes;
}

function writing(
  node: NodeGraph,
  reason: string,
  materials: readonly Material[],
  files: readonly FileWrite[] = [],
): Step[] {
  return [
    { action: "write", materials, files, reason },
    ...restartsFor(
      node,
      materials.map(({ name }) => name),
    ),
  ];
}

/** Plans a file with `content` beside the one that a flag names, and returns it with the flag's new value. */
function beside(pod: StaticPod, flag: string, name: string, content: string): { value: string; file: FileWrite } {
  const old = flagOf(pod, flag) ?? "";
  const value = join(dirname(old), name);
  const path = pathOnNode(pod, value);
  if (pod.mounts.some(([inside]) => inside === old)) {
    throw new InputError(`${pod.component} mounts ${old} by itself, so it would not see a file beside it`, {
      fix: `mount its folder in ${pod.path}`,
    });
  }
  return { value, file: { path, content, mode: 0o644 } };
}

/** Turns off the controller-manager's signers whose key has moved to an HSM or Vault, or else gives them one certificate. */
export async function planSigner(node: NodeGraph): Promise<Plan> {
  const restart = mendingRestart(node);
  if (!restart) return planSigningFiles(node);
  await requireMovedKeyWorks(node);
  return { steps: [restart] };
}

/** Points each signing flag at a file that holds the signer alone, so that the CA's own file may be a bundle. */
function planSigningFiles(node: NodeGraph): Plan {
  const pod = node.pods.get(MANAGER);
  if (!pod) throw new InputError(`this node has no manifest of ${MANAGER}`);
  const flags: Record<string, string> = {};
  const files = new Map<string, FileWrite>();
  for (const { flag, path, keyPath } of node.signingFlags) {
    const certificates = parseCertificates(required(node, path), path);
    const isShared = allOf(node, "bundle").some(({ location }) => location.path === path);
    if (certificates.length === 1 && !isShared) continue;
    const key = parsePrivateKey(required(node, keyPath), keyPath ?? "");
    const signer = certificates.filter((each) => each.matchesKey(key)).sort((a, b) => +b.notAfter - +a.notAfter)[0];
    if (!signer) throw new InputError(`${keyPath} is not the key of any certificate in ${path}`);
    const { value, file } = beside(
      pod,
      flag,
      `${basename(keyPath ?? path).replace(/\.\w+$/, "")}-signer.crt`,
      signer.pem,
    );
    flags[flag] = value;
    files.set(file.path, file);
  }
  if (files.size === 0) return { steps: [] };
  const reason = "a signing flag takes one certificate";
  return {
    steps: [...writing(node, reason, [], [...files.values()]), { action: "restart", consumer: MANAGER, flags, reason }],
  };
}

/** Takes outside CAs out of a file that decides which clients are accepted. */
export function planClientTrust(node: NodeGraph, typed: string, given: ServerTrustInputs): Plan {
  const { files } = node;
  const path = files.nodePath(typed);
  const bundles = clientTrustOf(node).map(({ bundle }) => bundle);
  const bundle = bundles.find(({ location }) => files.realPath(location.path) === files.realPath(path));
  if (!bundle) {
    const fix = suggestion(
      path,
      bundles.map(({ location }) => location.path),
    );
    throw new InputError(`no process on this node checks its clients against ${path}`, { fix });
  }
  const outside = outsideAuthorities(node, bundle, clusterTrust(node, given)).map(({ certificate }) => certificate);
  if (outside.length === 0) return { steps: [] };
  const materials = [{ ...bundle, certificates: bundle.certificates.filter((each) => !outside.includes(each)) }];
  const reason = `it let ${outside.map(({ subject }) => `"${subject}"`).join(" and ")} sign for clients`;

  // Pods also get this file as their server trust, so they are given a copy with all the CAs that it held.
  const pod = node.pods.get(MANAGER);
  const forPods = pod && node.links.some((link) => link.verifier === "pods" && link.bundle === bundle.name);
  if (!forPods) return { steps: writing(node, reason, materials) };
  const { value, file } = beside(pod, "root-ca-file", "server-trust.crt", formatCertificates(bundle.certificates));
  const flags = { "root-ca-file": value };
  const steps = writing(node, reason, materials, [file]);
  return {
    steps: steps.map((step) => (step.action === "restart" && step.consumer === MANAGER ? { ...step, flags } : step)),
  };
}

/** Rewrites a file with the same PEM blocks, formatted so that Go reads every one. */
export function planCleanPem(node: NodeGraph, typed: string): Plan {
  const { files } = node;
  const path = files.nodePath(typed);
  const materials = node.damage
    .filter(({ code, location }) => code === "malformed-pem" && files.realPath(location.path) === files.realPath(path))
    .flatMap(({ name }) => node.materials.get(name) ?? []);
  const reason = "Kubernetes skipped a malformed PEM block";
  if (materials.some(({ location }) => location.entry !== undefined))
    return { steps: writing(node, reason, materials) };
  const blocks = parsePem(required(node, path), path);
  if (blocks.some(({ encrypted }) => encrypted))
    throw new InputError(`${path} holds an encrypted key, which Kubernetes cannot read`);
  if (!blocks.some(({ flaw }) => flaw)) return { steps: [] };
  requireOnlyPem(required(node, path), path);
  const signing = node.signingFlags.find((flag) => files.realPath(flag.path) === files.realPath(path));
  if (signing && blocks.length > 1) {
    throw new InputError(`--${signing.flag} reads ${path}, and must find one certificate there`, {
      fix: "first run: kubetrust repair signer",
    });
  }
  const readers = allOf(node, "bundle").filter(
    ({ location }) => files.realPath(location.path) === files.realPath(path),
  );
  const content = blocks.map(({ label, der }) => formatPem(label, der)).join("");
  return { steps: writing(node, reason, [...new Set([...materials, ...readers])], [{ path, content }]) };
}
