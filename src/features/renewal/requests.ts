// Creates CSRs for an external CA. A CSR's key is kept in the state folder until its certificate is imported.
import type { KeyObject } from "node:crypto";
import { InputError } from "../../core/base/errors.ts";
import { canSign } from "../../core/issuance/issuing.ts";
import { type KeyChoice, nextKey } from "../../core/issuance/reissue.ts";
import { type SanChanges, sanTargets, selectNames } from "../../core/issuance/selection.ts";
import { allOf, type Credential, find } from "../../core/trust/model.ts";
import { identityOf, withSans } from "../../core/x509/identity.ts";
import { createCsr } from "../../core/x509/issue.ts";
import { describeKey, formatPrivateKey, parsePrivateKey } from "../../core/x509/key.ts";
import { timeFault } from "../../core/x509/verify.ts";
import { statePath } from "../../system/host/state-folder.ts";
import { kubeletCredential } from "../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { commit } from "../../system/transaction/commit.ts";

const INFO = { reason: "keys of certificate requests", keep: false, restarts: [] } as const;

/** A credential's name as a file name. */
export function fileNameOf(name: string): string {
  return name.replace(/[^\w.-]+/g, "_");
}

function keyPath({ files }: NodeGraph, name: string): string {
  return statePath(files, "requests", `${fileNameOf(name)}.key`);
}

/** The keys of the outstanding CSRs, by credential. */
export function requestedKeys(node: NodeGraph): Map<string, KeyObject> {
  return new Map(
    allOf(node, "credential").flatMap(({ name }) => {
      const bytes = node.files.read(keyPath(node, name));
      return bytes ? [[name, parsePrivateKey(bytes, keyPath(node, name))] as const] : [];
    }),
  );
}

export interface SigningRequest {
  readonly name: string;
  /** The CA that should sign it. */
  readonly issuer: string;
  /** The CSR, in PEM. */
  readonly request: string;
}

/** A kubelet can't replace a certificate that is not valid, and a control plane without the CA's key can't sign one. */
function strandedKubelet(node: NodeGraph): Credential[] {
  const credential = kubeletCredential(node);
  if (!node.apiServer || credential?.renewer !== "kubelet") return [];
  const hasKey = canSign(find(node, "authority", credential.authority));
  return !hasKey && timeFault(credential.certificate, new Date()) ? [credential] : [];
}

/** A repeated request reuses the stored key, so that a CSR already sent to the CA stays usable. Needs the lock. */
export async function makeRequests(
  node: NodeGraph,
  typed: readonly string[],
  options: KeyChoice & SanChanges,
): Promise<SigningRequest[]> {
  const { keepKey, keyType, addSans = [], removeSans = [] } = options;
  const names = selectNames(node, typed);
  const targets = sanTargets(node, names, options);
  const credentials = allOf(node, "credential").filter(({ copyOf }) => !copyOf);
  const from = (renewer: string): Credential[] => credentials.filter((each) => each.renewer === renewer);
  const external = from("external");
  const usual = external.length > 0 ? [...external, ...strandedKubelet(node)] : from("kubetrust");
  const left = names ? undefined : targets.find((target) => !usual.includes(target));
  if (left) {
    throw new InputError(`the SAN changes apply to ${left.name}, which is not among the requested certificates`, {
      fix: "name the certificate whose SANs should change",
    });
  }
  const waiting = requestedKeys(node);
  const made = await Promise.all(
    (names ? credentials.filter(({ name }) => names.has(name)) : usual).map(async (credential) => {
      const earlier = keepKey ? undefined : waiting.get(credential.name);
      const fits = earlier && (keyType === undefined || describeKey(earlier) === keyType);
      return { credential, key: fits ? earlier : await nextKey(node, credential, options) };
    }),
  );
  const writes = made
    .filter(({ credential, key }) => key !== credential.key)
    .map(({ credential, key }) => ({ path: keyPath(node, credential.name), content: formatPrivateKey(key) }));
  commit(node.files, writes, { command: "csr", ...INFO });
  return made.map(({ credential, key }) => {
    const { name, certificate } = credential;
    const identity = identityOf(certificate);
    const wanted = targets.includes(credential) ? withSans(identity, addSans, removeSans) : identity;
    return { name, issuer: certificate.issuer, request: createCsr(wanted, key) };
  });
}

/** Removes the stored CSR keys that are now installed. Needs the lock. */
export function closeRequests(node: NodeGraph): void {
  const waiting = requestedKeys(node);
  const installed = allOf(node, "credential").filter(({ name, certificate }) => {
    const key = waiting.get(name);
    return key && certificate.matchesKey(key);
  });
  const writes = installed.map(({ name }) => ({ path: keyPath(node, name), content: undefined }));
  commit(node.files, writes, { command: "import", ...INFO });
}
