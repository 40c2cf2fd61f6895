// Finds flags that are unset, that name a file which the component can't use, or that do not suit each other.

import { canSign } from "../../../core/issuance/issuing.ts";
import { allOf, find, type Link, locationsOf } from "../../../core/trust/model.ts";
import { parseCertificates } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { podOf } from "../../../system/layouts/machine.ts";
import { GraphReader } from "../../../system/layouts/reader.ts";
import { flagOf, pathOnNode, type StaticPod } from "../../../system/layouts/static-pod.ts";
import { mendingRestart } from "../../../system/node/request-signing.ts";
import { startFaults } from "../../../system/node/startup.ts";
import { afterStep } from "../../../system/transaction/preview.ts";
import type { Diagnosis, Examination } from "../examination.ts";
import { command, keyFix, subjectFix } from "../fixes.ts";
import { ALLOWED_NAMES, allowedProxyNames } from "../repair/flag.ts";
import { checkDamage } from "./files.ts";

const API = "kube-apiserver";

/** A node that lacks the flag's usual file too was set up to do without it. */
export function checkUnsetFlags(exam: Examination): Diagnosis[] {
  const { node } = exam;
  return (node.layout.trustFlags?.(node) ?? []).flatMap(({ pod, flag, usual, whenUnset }): Diagnosis[] => {
    if (!whenUnset || flagOf(pod, flag) || !node.files.exists(pathOnNode(pod, usual))) return [];
    const message = `${pod.component} has no --${flag} in ${pod.path}, so ${whenUnset}`;
    const fix = command(exam, "repair", "flag", pod.component, flag);
    return [
      {
        code: "missing",
        severity: "error",
        subject: pod.path,
        message,
        fix,
        links: linksOfFlag(node, pod, flag, usual),
      },
    ];
  });
}

/** The links that would use the flag's file, if it were set. */
function linksOfFlag(node: NodeGraph, pod: StaticPod, flag: string, usual: string): Link[] {
  const after = afterStep(node, { action: "restart", consumer: pod.component, flags: { [flag]: usual }, reason: "" });
  const present = new Set(node.links.map((link) => JSON.stringify(link)));
  const presents = ({ credential, presenter }: Link): boolean => {
    const material = presenter === pod.component ? after.materials.get(credential) : undefined;
    return material !== undefined && locationsOf(material).some(({ path }) => path === pathOnNode(pod, usual));
  };
  return after.links.filter((link) => !present.has(JSON.stringify(link)) || presents(link));
}

/** Reports what would stop a component at its next start, unless one of `found` is about the same file. */
export function checkStartup(exam: Examination, found: readonly Diagnosis[]): Diagnosis[] {
  const { node } = exam;
  if (exam.lone || node.isDetached) return [];
  // The other distributions write some of these files as they start.
  const restartedUnits = node.custody?.isReadOnly ? [] : [...(node.flagFiles?.keys() ?? [])];
  const reported = new Set(found.flatMap(({ severity, subject }) => (severity === "error" ? subject : [])));
  return [...node.pods.keys(), ...restartedUnits, ...(node.etcdUnit ? ["etcd"] : []), "kubelet"].flatMap((consumer) =>
    startFaults(node, consumer)
      .filter(({ paths }) => !paths.some((path) => reported.has(path)))
      // A file that a kubeconfig refers to is not among the paths.
      .filter(({ message }) => !found.some((each) => each.severity === "error" && each.message === message))
      .map(({ message, fix = "", paths }): Diagnosis => {
        const lost = paths.find((path) => !node.files.exists(path));
        const hasMoved = node.signingFlags.some(({ keyPath }) => keyPath === lost) && mendingRestart(node);
        return {
          code: "cannot-start",
          severity: "error",
          subject: lost ?? podOf(node, consumer)?.path ?? paths[0] ?? consumer,
          message: `${consumer} would fail at its next start: ${message}`,
          fix: lost && hasMoved ? command(exam, "repair", "signer") : ((lost && keyFix(exam, lost)) ?? fix),
        };
      }),
  );
}

export function checkSigningFlags(exam: Examination): Diagnosis[] {
  const { node } = exam;
  const reader = new GraphReader(node.files);
  const accepted = find(node, "bundle", node.apiServer?.clientCa);
  const bundles = node.signingFlags.flatMap(({ flag, path, keyPath }): Diagnosis[] => {
    // The CA's own pair is part of the graph, and its damage is reported there.
    const own = find(node, "authority", node.roles.clientCa);
    const isOwn =
      (own?.location.path === path && own.keyLocation.path === keyPath) ||
      node.damage.some((each) => each.location.path === path);
    if (!isOwn) reader.authority(`--${flag}`, path, keyPath ?? path);
    const [signer, ...others] = new GraphReader(node.files).parse(flag, { path }, parseCertificates) ?? [];
    if (others.length > 0) {
      const message =
        `kube-controller-manager will crash at its next start: --${flag} reads ${path}, ` +
        `which holds ${others.length + 1} certificates and must hold one`;
      const fix = command(exam, "repair", "signer");
      return [{ code: "signer-is-bundle", severity: "error", subject: path, message, fix }];
    }
    const signsClients =
      !/kubelet-serving|legacy-unknown/.test(flag) && canSign(find(reader.graph([]), "authority", `--${flag}`));
    const isAccepted = accepted?.certificates.some((ca) => ca.keyId === signer?.keyId) ?? true;
    // Canonical Kubernetes gives these flags its servers' CA, and has k8sd sign its kubelets' certificates.
    if (!signer || !signsClients || isAccepted || node.custody) return [];
    return [
      {
        code: "unknown-authority",
        severity: "error",
        subject: path,
        message: `kube-controller-manager signs kubelets' certificates with "${signer.subject}" (--${flag}), which is not in ${accepted?.location.path}, so the API server refuses them`,
        fix: `give --${flag} and its key's flag a CA that is in ${accepted?.location.path}`,
      },
    ];
  });
  // The usual fix for a CA's own pair is to remove the key, but here that would stop the controller-manager.
  const fix = "give each signing flag the certificate of its key, as a file with that one certificate";
  const damage = reader.graph([]).damage.map((each) => ({ ...each, fix }));
  return [...bundles, ...checkDamage({ ...exam, node: { ...node, damage } })];
}

function allowedNamesFix(exam: Examination, { path }: StaticPod): string {
  const { custody } = exam.node;
  return custody
    ? `set --${ALLOWED_NAMES} to the common name of the front proxy's client in ${path}, then run: ${custody.procedures.restart}`
    : command(exam, "repair", "flag", API, ALLOWED_NAMES);
}

/** Aggregated API servers accept user headers only from a proxy client that has one of the allowed names. */
export function checkProxyName(exam: Examination): Diagnosis[] {
  const { node } = exam;
  const pod = podOf(node, API);
  const allowed = allowedProxyNames(pod);
  const client = flagOf(pod, "proxy-client-cert-file") && find(node, "credential", node.roles.frontProxyClient);
  if (!pod || !client || allowed.length === 0) return [];
  const { commonName } = detailsOf(client.certificate);
  if (allowed.includes(commonName)) return [];
  const hasWrongName = allowed.includes(node.layout.usualSubject?.(node, client.name)?.commonName ?? "");
  return [
    {
      code: "name-mismatch",
      severity: "error",
      subject: pod.path,
      message: `${client.location.path} has the common name ${commonName}, and --${ALLOWED_NAMES} has only ${allowed.join(", ")}`,
      fix: hasWrongName ? subjectFix(exam, client) : allowedNamesFix(exam, pod),
      links: node.links.filter(({ credential }) => credential === client.name),
    },
  ];
}

/** A client that the front proxy's CA has signed is believed when it names another user in a header. */
export function checkSharedCa(exam: Examination): Diagnosis[] {
  const { node } = exam;
  const pod = podOf(node, API);
  const file = flagOf(pod, "requestheader-client-ca-file");
  if (!pod || !file) return [];
  const real = node.files.realPath(pathOnNode(pod, file));
  const proxies = allOf(node, "bundle").find(({ location }) => node.files.realPath(location.path) === real);
  const clients = find(node, "bundle", node.apiServer?.clientCa);
  const shared = proxies?.certificates.find((ca) => clients?.certificates.some(({ keyId }) => keyId === ca.keyId));
  if (!proxies || !clients || !shared) return [];
  const allowed = allowedProxyNames(pod);
  const isOpen = allowed.length === 0;
  const who = isOpen
    ? `--${ALLOWED_NAMES} is empty, so every client certificate, even a kubelet's,`
    : `anyone who gets a client certificate for the name ${allowed.join(" or ")}`;
  return [
    {
      code: "shared-ca",
      severity: isOpen ? "error" : "warning",
      subject: proxies.location.path,
      message: `"${shared.subject}" is both the client CA and the front proxy's CA: ${who} can act as any user`,
      fix: isOpen
        ? allowedNamesFix(exam, pod)
        : "on every control-plane node, give --requestheader-client-ca-file a CA that signs nothing else, and --proxy-client-cert-file a certificate from it",
    },
  ];
}
