// Finds files that are unreadable, that have loose permissions, or that do not suit the flag that names them.

import { statSync } from "node:fs";
import { shellQuote } from "../../../core/base/text.ts";
import { canSign } from "../../../core/issuance/issuing.ts";
import { type Damage, find, locationsOf, type Material } from "../../../core/trust/model.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { parseCertificates } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { GraphReader } from "../../../system/layouts/reader.ts";
import { flagOf } from "../../../system/layouts/static-pod.ts";
import type { Diagnosis, Examination } from "../examination.ts";
import { command, initFix, isRenewable, renewFix, shellPath, syncFix } from "../fixes.ts";

export function checkDamage(exam: Examination): Diagnosis[] {
  return exam.node.damage.map((damage) => ({
    code: damage.code,
    severity: "error",
    subject: damage.location.path,
    message: damage.message,
    fix: damageFix(exam, damage),
    links: exam.node.links.filter(({ bundle, credential }) => [bundle, credential].includes(damage.name)),
  }));
}

function damageFix(exam: Examination, { code, name, location, message, fix }: Damage): string {
  if (fix && message.includes("permission denied")) return fix;
  if (code === "malformed-pem") return command(exam, "repair", "pem", location.path);
  const credential = find(exam.node, "credential", name);
  // The certificate was readable, so it is the key that is lost, and a renewal makes a new one.
  if (credential && isRenewable(exam, credential)) return renewFix(exam, credential);
  const { layout } = exam.node;
  const isUsual = [...layout.names.certificates, ...layout.names.kubeconfigs].includes(name);
  const isKubeadms = exam.distribution === "kubeadm" && !exam.lone && isUsual;
  const init =
    isKubeadms && canSign(find(exam.node, "authority", layout.expectedAuthority(name)))
      ? initFix(exam, name)
      : undefined;
  if (init) return init;
  const sync = location.entry !== undefined && exam.wanted.length > 0 ? syncFix(exam, name) : undefined;
  return (
    sync ??
    fix ??
    `restore ${location.path} from another node or a backup; kubetrust rollback --list shows kubetrust's backups`
  );
}

function secretPathOf(material: Material): string | undefined {
  if (material.kind === "bundle") return undefined;
  if (material.kind !== "token-keys") return material.key && material.keyLocation.path;
  return material.keys.some((key) => key.type === "private") ? material.location.path : undefined;
}

/** A key may be shared with a group on purpose, so only world-readable keys are reported. */
export function checkModes(exam: Examination): Diagnosis[] {
  const { files, materials, clients } = exam.node;
  const secret = new Set([
    ...[...materials.values()].map(secretPathOf),
    ...clients.map(({ path, token, name }) =>
      token || hasRole(exam.node, name, "kubeletBootstrap") ? path : undefined,
    ),
  ]);
  const paths = new Set([...[...materials.values()].flatMap(locationsOf), ...clients].map(({ path }) => path));
  return [...paths].flatMap((path): Diagnosis[] => {
    if (!path.startsWith("/")) return [];
    let mode: number;
    try {
      mode = statSync(files.hostPath(path)).mode & 0o777;
    } catch {
      // It is reported as unreadable.
      return [];
    }
    const isExposed = secret.has(path) && (mode & 0o004) !== 0;
    if (!isExposed && !(mode & 0o002)) return [];
    const what = isExposed ? "holds a credential that every user can read" : "can be changed by every user";
    return [
      {
        code: "loose-permissions",
        severity: "warning",
        subject: path,
        message: `${path} ${what}: its mode is 0${mode.toString(8)}`,
        fix: `chmod ${secret.has(path) ? "o-rwx" : "o-w"} ${shellPath(exam, path)}`,
      },
    ];
  });
}

export function checkSigningFlags(exam: Examination): Diagnosis[] {
  const { node } = exam;
  const reader = new GraphReader(node.files);
  const bundles = node.signingFlags.flatMap(({ flag, path, keyPath }): Diagnosis[] => {
    // The CA's own pair is part of the graph, and its damage is reported there.
    const isOwn =
      find(node, "authority", node.roles.clientCa)?.location.path === path ||
      node.damage.some((each) => each.location.path === path);
    if (!isOwn) reader.authority(`--${flag}`, path, keyPath ?? path);
    const { length } = new GraphReader(node.files).parse(flag, { path }, parseCertificates) ?? [];
    if (length < 2) return [];
    const message =
      `kube-controller-manager will crash at its next start: --${flag} reads ${path}, ` +
      `which holds ${length} certificates and must hold one`;
    return [
      { code: "signer-is-bundle", severity: "error", subject: path, message, fix: command(exam, "repair", "signer") },
    ];
  });
  // The usual fix for a CA's own pair is to remove the key, but here that would stop the controller-manager.
  const fix = "give each signing flag the certificate of its key, as a file with that one certificate";
  const damage = reader.graph([]).damage.map((each) => ({ ...each, fix }));
  return [...bundles, ...checkDamage({ ...exam, node: { ...node, damage } })];
}

/** Aggregated API servers accept user headers only from a proxy client that has one of the allowed names. */
export function checkProxyName({ node }: Examination): Diagnosis[] {
  const pod = node.pods.get("kube-apiserver");
  const allowed = (pod?.flags.get("requestheader-allowed-names") ?? [])
    .flatMap((list) => list.split(","))
    .filter(Boolean);
  const client = flagOf(pod, "proxy-client-cert-file") && find(node, "credential", node.roles.frontProxyClient);
  if (!pod || !client || allowed.length === 0) return [];
  const { commonName } = detailsOf(client.certificate);
  if (allowed.includes(commonName)) return [];
  return [
    {
      code: "name-mismatch",
      severity: "error",
      subject: pod.path,
      message: `${client.location.path} has the common name ${commonName}, and --requestheader-allowed-names has only ${allowed.join(", ")}`,
      fix: `add ${shellQuote(commonName)} to --requestheader-allowed-names in ${pod.path}`,
      links: node.links.filter(({ credential }) => credential === client.name),
    },
  ];
}
