// Computes the findings of `doctor --cluster`.
import { formatDuration, formatTime } from "../../core/base/duration.ts";
import { shellQuote } from "../../core/base/text.ts";
import { endsSoon } from "../../core/issuance/lifetime.ts";
import { issuersOf } from "../../core/trust/bundle.ts";
import type { Finding } from "../../core/trust/findings.ts";
import type { Certificate } from "../../core/x509/certificate.ts";
import { type Fault, timeFault, verifyChain } from "../../core/x509/verify.ts";
import { describeTarget, type WebhookTarget } from "../webhook/plan/targets.ts";
import { type CaBundle, type Inventory, servingSecrets, type TlsSecret } from "./cluster.ts";

interface ExpiryWindow {
  readonly now: Date;
  readonly horizon: number | undefined;
}

type Problem = Pick<Finding, "code" | "message"> & { readonly severity?: Finding["severity"] };

export function examineInventory(inventory: Inventory, expiryWindow: ExpiryWindow): Finding[] {
  const secretsOf = servingSecrets(inventory);
  const findings = (subject: string, problems: readonly Problem[], fix: string): Finding[] =>
    problems.map(({ code, message, severity = "error" }) => ({ code, severity, subject, message, fix }));
  return [
    ...inventory.refused.flatMap(({ resource, error }) =>
      findings(resource.plural, [{ code: "unauthorized", message: error.message }], error.fix ?? ""),
    ),
    ...inventory.secrets.flatMap((secret) =>
      findings(`Secret ${secret.namespace}/${secret.name}`, secretProblems(secret, expiryWindow), secretFix(secret)),
    ),
    ...inventory.caBundles.flatMap((bundle) => {
      const secrets = secretsOf(bundle.target);
      return findings(
        describeTarget(bundle.target),
        bundleProblems(bundle, secrets, expiryWindow),
        bundleFix(bundle.target, secrets),
      );
    }),
  ];
}

function expiryProblems(certificate: Certificate, { now, horizon }: ExpiryWindow): Problem[] {
  const fault = timeFault(certificate, now);
  if (fault) return [fault];
  if (!endsSoon(certificate, now, horizon)) return [];
  const left = formatDuration(certificate.notAfter.getTime() - now.getTime());
  const message = `"${certificate.subject}" expires in ${left}, at ${formatTime(certificate.notAfter)}`;
  return [{ code: "expires-soon", severity: "warning", message }];
}

function secretProblems(secret: TlsSecret, expiryWindow: ExpiryWindow): Problem[] {
  const { damage = "", keyFault, authorities } = secret;
  const [leaf, ...sent] = secret.certificates;
  if (!leaf) return [{ code: "unreadable", message: damage }];
  const issuers = issuersOf(leaf, [...sent, ...authorities]);
  return [
    ...(keyFault ? [{ code: "key-mismatch", message: keyFault }] : []),
    ...expiryProblems(leaf, expiryWindow),
    // A client may hold another certificate of the same CA, as with a cross-signed root.
    ...issuers
      .flatMap((each) => expiryProblems(each, expiryWindow))
      .map((each): Problem => ({ ...each, severity: "warning" })),
  ];
}

function bundleProblems(bundle: CaBundle, secrets: readonly TlsSecret[], expiryWindow: ExpiryWindow): Problem[] {
  const { target, certificates: roots, damage } = bundle;
  if (damage) return [{ code: "unreadable", message: damage }];
  if (target.unverified) {
    const message = `the API server does not verify ${target.host}, as insecureSkipTLSVerify is set`;
    return [{ code: "insecure-skip-verify", severity: "warning", message }];
  }
  // Without a caBundle the API server trusts the public CAs, which may sign for a URL but never for a Service.
  const [longest] = roots.toSorted((a, b) => b.notAfter.getTime() - a.notAfter.getTime());
  if (!longest) {
    const message = `it has no caBundle, so the API server cannot verify ${target.host}`;
    return target.host.endsWith(".svc") ? [{ code: "missing", message }] : [];
  }
  const verdicts = secrets.flatMap(({ name, certificates: [leaf, ...intermediates] }) =>
    leaf
      ? [{ name, ...verifyChain(leaf, { intermediates, roots, usage: "server", name: target.host, ...expiryWindow }) }]
      : [],
  );
  // The server presents only one of these certificates, and it is not known which.
  const [best] = verdicts.toSorted((a, b) => a.faults.length - b.faults.length);
  if (!best || best.faults.length === 0) return expiryProblems(best?.chain.at(-1) ?? longest, expiryWindow);
  return best.faults.map(({ code, message }: Fault) => ({
    code,
    message: `the API server refuses the certificate that the Secret ${best.name} holds for ${target.host}: ${message}`,
  }));
}

function ensureCommand(namespace: string, service: string, secret: string | undefined): string {
  const words = ["-n", namespace, "--service", service, ...(secret ? ["--secret", secret] : [])];
  return `kubetrust webhook ensure ${words.map(shellQuote).join(" ")}`;
}

function secretFix({ namespace, name, managedBy }: TlsSecret): string {
  if (managedBy === "cert-manager") return `see why it is not renewed: kubectl describe certificates -n ${namespace}`;
  if (managedBy === "service-ca")
    return `have service-ca issue it again: kubectl delete secret -n ${namespace} ${name}`;
  if (managedBy === "kubetrust") {
    return `check that its WebhookCertificate is ready or its renewer is running: kubectl get events -n ${namespace}`;
  }
  const create = `kubectl create secret tls -n ${namespace} ${name} --cert tls.crt --key tls.key`;
  return `store a new pair: ${create} --dry-run=client -o yaml | kubectl apply --server-side --force-conflicts -f -`;
}

function bundleFix({ service, injector, unverified, host }: WebhookTarget, secrets: readonly TlsSecret[]): string {
  const [namespace, name] = service?.split("/") ?? [];
  if (injector) return `${injector} should inject this caBundle: check that it is running, and read its log`;
  if (unverified) return "give the server a certificate from a CA, and set caBundle in place of that field";
  if (!namespace || !name) return `set caBundle to the CA that signs for ${host}, in base64`;
  const [secret] = secrets;
  // Without the Secret that the server mounts, the command would issue a certificate that nobody serves.
  return secret
    ? ensureCommand(namespace, name, secret.name)
    : `${ensureCommand(namespace, name, undefined)} --secret SECRET, with the Secret that the server mounts`;
}
