// Requests a kubelet's certificates from the CSR API, for a node that has no CA key.

import { type KeyObject, randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { formatDuration, MINUTE, SECOND } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import { decodeBase64 } from "../../core/base/text.ts";
import { listAt, stringAt, valueAt } from "../../core/base/yaml.ts";
import { issuersOf } from "../../core/trust/bundle.ts";
import { labelled } from "../../core/trust/labels.ts";
import type { Credential } from "../../core/trust/model.ts";
import { type Certificates, parseCertificates } from "../../core/x509/certificate.ts";
import type { Usage } from "../../core/x509/details.ts";
import { type Identity, identityOf } from "../../core/x509/identity.ts";
import { createCsr } from "../../core/x509/issue.ts";
import { timeFault } from "../../core/x509/verify.ts";
import { type ApiClient, ApiError } from "./client.ts";
import { type ApiObject, type Resource, resource } from "./resources.ts";

/** This is long enough for a person to approve a request from another terminal. */
export const CSR_TIMEOUT: number = 5 * MINUTE;

export const REQUESTS: Resource = resource("certificates.k8s.io/v1", "CertificateSigningRequest");
/** Clusters before 1.19 have only this version, in which the request's content determines the signer. */
const V1BETA1_REQUESTS = resource("certificates.k8s.io/v1beta1", "CertificateSigningRequest");

const SIGNERS: Readonly<Record<Usage, string>> = {
  client: "kubernetes.io/kube-apiserver-client-kubelet",
  server: "kubernetes.io/kubelet-serving",
};

export interface KubeletCsrOptions {
  /** The new certificate's key. */
  readonly key: KeyObject;
  /** The default is the identity of the old certificate. */
  readonly identity?: Identity | undefined;
  readonly usage: Usage;
  /** The requested lifetime. The signer caps it at its own duration, and ignores it before 1.22. */
  readonly validity?: number | undefined;
  /** How long to wait for approval and signing. */
  readonly timeout?: number | undefined;
  readonly progress?: ((message: string) => void) | undefined;
  /** Ends the wait. The request stays in the cluster. */
  readonly signal?: AbortSignal | undefined;
}

/** Requests a new client or serving credential. `client` authenticates as the kubelet, or with a bootstrap token. */
export async function requestKubeletCredential(
  client: ApiClient,
  credential: Credential,
  order: KubeletCsrOptions,
): Promise<Credential> {
  const { identity = identityOf(credential.certificate), key } = order;
  const [certificate, ...rest] = await requestKubeletCertificate(client, { ...order, identity });
  // The built-in signer returns only the leaf, so a cross-signed CA is kept from the earlier chain.
  const earlier = credential.chain.filter((each) => !timeFault(each, new Date()));
  const chain = issuersOf(certificate, rest.length > 0 ? rest : earlier).filter((each) => !each.isSelfSigned);
  return { ...credential, certificate, key, chain };
}

/** Like `requestKubeletCredential`, for a kubelet that has no earlier certificate. It returns what the signer sent. */
export async function requestKubeletCertificate(
  client: ApiClient,
  order: KubeletCsrOptions & { readonly identity: Identity },
): Promise<Certificates> {
  const { usage, key, identity, validity } = order;
  const metadata = labelled({ name: `kubetrust-${usage}-${randomBytes(5).toString("hex")}` }, "request");
  const spec = {
    request: Buffer.from(createCsr(identity, key)).toString("base64"),
    // Older approvers require exactly these usages, whatever the type of key.
    usages: ["digital signature", "key encipherment", `${usage} auth`],
  };
  const expirationSeconds = validity && Math.min(Math.round(validity / SECOND), 2 ** 31 - 1);
  let kind = REQUESTS;
  try {
    await client.create(kind, { metadata, spec: { ...spec, signerName: SIGNERS[usage], expirationSeconds } });
  } catch (error) {
    if (!(error instanceof ApiError && error.status === 404)) throw error;
    kind = V1BETA1_REQUESTS;
    await client.create(kind, { metadata, spec });
  }

  const { name } = metadata;
  // The controller-manager approves a kubelet's request for a client certificate, but never one for a serving certificate.
  const isAutoApproved = usage === "client";
  const [certificate, ...rest] = await waitForCertificate(client, kind, name, { ...order, isAutoApproved });
  if (!certificate.matchesKey(key)) throw new KubetrustError(`the certificate of request ${name} is for another key`);
  const fault = timeFault(certificate, new Date());
  if (fault) {
    throw new KubetrustError(`the certificate of request ${name} is not valid here: ${fault.message}`, {
      fix: "compare this machine's clock with the control plane's",
      failure: "clock-wrong",
    });
  }
  return [certificate, ...rest];
}

/** Waits until a request is approved and signed. `retry` is the advice for one that nobody approves in time. */
export async function waitForCertificate(
  client: ApiClient,
  kind: Resource,
  name: string,
  order: Pick<KubeletCsrOptions, "timeout" | "progress" | "signal"> & { readonly isAutoApproved?: boolean },
  retry = "run this again, and approve the new request while it waits",
): Promise<Certificates> {
  const { timeout = CSR_TIMEOUT, progress, signal, isAutoApproved } = order;
  const approve = `kubectl certificate approve ${name}`;
  const start = performance.now();
  let hasPrompted = false;
  for (let request: ApiObject | undefined; ; ) {
    const elapsed = performance.now() - start;
    try {
      request = await client.get(kind, { name });
      if (!request) throw new KubetrustError(`request ${name} was deleted`, { failure: "request-denied" });
    } catch (error) {
      // The API server may restart meanwhile, and the request outlives that.
      const isTransient = error instanceof ApiError && (error.status ?? 500) >= 500;
      if (!isTransient || elapsed >= timeout) throw error;
    }
    const conditions = listAt(request, "status", "conditions");
    const condition = (type: string): unknown => conditions.find((each) => valueAt(each, "type") === type);
    const refusal = condition("Denied") ?? condition("Failed");
    if (refusal) {
      const why = stringAt(refusal, "message") ?? stringAt(refusal, "reason") ?? "no reason was given";
      throw new KubetrustError(`request ${name} ${condition("Denied") ? "was denied" : "failed"}: ${why}`, {
        failure: "request-denied",
      });
    }
    const issued = stringAt(request, "status", "certificate");
    if (issued) return parseCertificates(decodeBase64(issued, `request ${name}`), `request ${name}`);

    const approved = condition("Approved") !== undefined;
    if (elapsed >= timeout) {
      throw new KubetrustError(
        `request ${name} was not ${approved ? "signed" : "approved"} within ${formatDuration(timeout)}`,
        {
          fix: approved ? "check that the controller-manager runs, and has the CA's key" : retry,
          failure: "timeout",
        },
      );
    }
    if (!approved && !hasPrompted && elapsed > SECOND) {
      hasPrompted = true;
      const awaited = isAutoApproved
        ? "the controller-manager, which normally approves the request by itself; only if it does not, run"
        : "an administrator to run";
      progress?.(`waiting up to ${formatDuration(timeout)} for ${awaited}: ${approve}`);
    }
    await sleep(Math.min(100 + elapsed / 4, 2 * SECOND), undefined, { signal });
  }
}
