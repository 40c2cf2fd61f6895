// Renews a kubelet's certificates, which may need the API server. The offline planner can't do that part.

import { formatDuration, formatTime, SECOND, YEAR } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import { listAt, stringAt } from "../../core/base/yaml.ts";
import { clockFault } from "../../core/issuance/clock.ts";
import { deviation } from "../../core/issuance/convergence.ts";
import { defectOf, renewalReason } from "../../core/issuance/due.ts";
import { canSign, issue } from "../../core/issuance/issuing.ts";
import { BACKDATING, credentialDueAt } from "../../core/issuance/lifetime.ts";
import { chainFor, nextKey } from "../../core/issuance/reissue.ts";
import { hasSan, sanTargets, selectNames } from "../../core/issuance/selection.ts";
import { type Credential, find, withMaterials } from "../../core/trust/model.ts";
import type { Notice } from "../../core/trust/plan.ts";
import { type Identity, identityOf, withSans } from "../../core/x509/identity.ts";
import type { KeyType } from "../../core/x509/key.ts";
import { parseSan, type San } from "../../core/x509/names.ts";
import { timeFault } from "../../core/x509/verify.ts";
import { ApiClient, ApiError } from "../../system/kube/client.ts";
import { requestKubeletCredential } from "../../system/kube/kubelet-csr.ts";
import { NODES } from "../../system/kube/resources.ts";
import {
  addressesOf,
  kubeletCredential,
  kubeletUsage,
  nodeNameOf,
  servingIdentity,
} from "../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { nodeClient, serverOf } from "../../system/node/api-client.ts";
import { kubeletOutlasts, SHORTEST_SIGNED, signingDurationOf } from "../../system/node/signing-duration.ts";
import type { RenewalDecision, RenewalRequest } from "./plan/model.ts";
import { lifetimeWithDoubtfulClock, planRenewal, type RenewalPlan } from "./plan/renewal.ts";
import { ifClockIsRight, REJOIN_FIX } from "./plan/warnings.ts";

/** A signer may take its backdating out of the lifetime, and an old one rounds to minutes. */
const SIGNER_TOLERANCE = 1.5 * BACKDATING;

export interface KubeletOptions {
  /** The lifetime that the user gave for all certificates. A kubelet's defaults to the cluster's signing duration. */
  readonly validity?: number | undefined;
  /** The lifetime of a kubelet's client certificate. A longer-lived one is renewed even if it is not named. */
  readonly kubeletValidity?: number | undefined;
  /** Also renews a certificate whose lifetime or key type is not the one that was asked for. */
  readonly converge?: boolean | undefined;
  /** A bootstrap token, for a kubelet that the API no longer accepts. */
  readonly token?: string | undefined;
  readonly csrTimeout?: number | undefined;
  /** Sends no request. */
  readonly dryRun?: boolean | undefined;
  readonly progress?: ((message: string) => void) | undefined;
}

/** `planRenewal`, with the kubelet's certificates. Unlike that, it may send requests to the API and wait for them. */
export async function planWithKubelet(
  node: NodeGraph,
  request: RenewalRequest,
  options: KubeletOptions,
): Promise<RenewalPlan> {
  const kubelet = new KubeletRenewal(node, request, options);
  await kubelet.decideClient();
  await kubelet.decideServing();
  const plan = await planRenewal(node, { ...request, decided: kubelet.decided });
  return {
    ...plan,
    // In a dry run no CSR is sent, so such a renewal appears in the steps but has no new dates to show.
    renewed: plan.renewed.filter(({ before, after }) => after !== before),
    warnings: [...plan.warnings, ...kubelet.warnings],
  };
}

class KubeletRenewal {
  readonly decided = new Map<string, RenewalDecision>();
  readonly warnings: Notice[] = [];
  readonly #request: RenewalRequest;
  readonly #options: KubeletOptions;
  readonly #names: ReadonlySet<string> | undefined;
  readonly #sanTargets: readonly Credential[];
  readonly #clockError: Notice | undefined;
  /** The graph gains the new client credential once it is issued, and the serving CSR is then sent with that. */
  #node: NodeGraph;

  constructor(node: NodeGraph, request: RenewalRequest, options: KubeletOptions) {
    this.#node = node;
    this.#request = request;
    this.#options = options;
    this.#names = selectNames(node, request.names ?? []);
    this.#clockError = clockFault(node, request.now);
    this.#sanTargets = sanTargets(node, this.#names, request);
  }

  async decideClient(): Promise<void> {
    const before = kubeletCredential(this.#node);
    if (!before || !this.#canRenew(before) || (this.#names && !this.#names.has(before.name))) return;
    const { kubeletValidity, token } = this.#options;
    const { now } = this.#request;
    const rotates = before.renewer === "kubelet";
    const isOverlong = kubeletValidity !== undefined && kubeletOutlasts(this.#node, kubeletValidity, now);
    const isOutsideValidity = timeFault(before.certificate, now) !== undefined;
    const validity = (rotates ? kubeletValidity : undefined) ?? this.#options.validity;
    const change = isOverlong
      ? "its lifetime is longer than --kubelet-validity"
      : this.#clientDeviation(before, validity);
    if (!this.#names && !(rotates && change) && !isOutsideValidity && token === undefined) return;
    await this.#decide(before, change, async () => {
      const after = await this.#successor(before, identityOf(before.certificate), validity, token);
      if (after !== before && !this.#hasKey(before)) await this.#requireAccepted(after);
      return after;
    });
  }

  async decideServing(): Promise<void> {
    const before = find(this.#node, "credential", this.#node.roles.kubeletServing);
    if (!before || !this.#canRenew(before)) return;
    const isSelfSigned = before.renewer === "nobody";
    const mustReplace =
      isSelfSigned && timeFault(before.certificate, this.#request.now) !== undefined && this.#hasKey(before);
    if (!(this.#names?.has(before.name) ?? mustReplace)) return;
    const { addSans = [], removeSans = [] } = this.#sanTargets.includes(before) ? this.#request : {};
    const differs = addSans.some((san) => !hasSan(before, san)) || removeSans.some((san) => hasSan(before, san));
    await this.#decide(
      before,
      isSelfSigned
        ? "it is self-signed"
        : differs
          ? "its names change"
          : this.#deviation(before, this.#options.validity, this.#request.keyType),
      async () => {
        const { sans } = before.certificate;
        const name = nodeNameOf(this.#node);
        const found = isSelfSigned || !sans.some(({ type }) => type === "ip") ? await this.#addresses(name) : [];
        const identity = withSans(servingIdentity(name, [...sans, ...found]), addSans, removeSans);
        const after = await this.#successor(before, identity, this.#options.validity, undefined);
        if (after === before) return after;
        this.warnings.push(...servingWarnings(after, this.#hasKey(before)));
        return after;
      },
    );
  }

  /** The kubelet's next rotation would undo any lifetime but the cluster's, and any key type. So those need its name. */
  #clientDeviation(before: Credential, validity: number | undefined): string | undefined {
    return this.#names || before.renewer !== "kubelet"
      ? this.#deviation(before, validity, this.#request.keyType)
      : this.#deviation(before, this.#options.kubeletValidity, undefined);
  }

  /** Through the CSR API the signer chooses the lifetime, so a new certificate might differ just as the old one does. */
  #deviation(before: Credential, validity: number | undefined, keyType: KeyType | undefined): string | undefined {
    if (!this.#options.converge) return undefined;
    const desired = { validity: this.#hasKey(before) ? validity : undefined, tolerance: SIGNER_TOLERANCE, keyType };
    return deviation(this.#node, before, desired, this.#request.now);
  }

  #hasKey({ authority }: Credential): boolean {
    return canSign(find(this.#node, "authority", authority));
  }

  /**
   * Whether this class can renew the credential. A control plane without the CA's key can't sign CSRs either, so that
   * case, and a certificate from another CA, are left to `kubetrust csr`.
   */
  #canRenew(credential: Credential): boolean {
    const { certificate, renewer, authority } = credential;
    const ca = find(this.#node, "authority", authority)?.certificate;
    const isForeign = renewer === "external" && ca !== undefined && certificate.issuer !== ca.subject;
    return !isForeign && !credential.procedure && (this.#hasKey(credential) || !this.#node.apiServer);
  }

  /** A failure is recorded as an error in the plan, so that the other certificates are still renewed. */
  async #decide(before: Credential, change: string | undefined, make: () => Promise<Credential>): Promise<void> {
    const { name } = before;
    const { now, ifDue } = this.#request;
    const fault = before.renewer === "nobody" ? undefined : renewalReason(this.#node, before, now);
    const reason = fault ?? change ?? (ifDue ? undefined : "asked for");
    if (reason === undefined) {
      this.decided.set(name, { skip: `not due until ${formatTime(credentialDueAt(this.#node, before))}` });
      return;
    }
    const ca = find(this.#node, "authority", before.authority)?.certificate;
    const canWait = fault === undefined && !timeFault(before.certificate, now);
    if (this.#clockError && (canWait || (ca && now < ca.notBefore))) {
      this.decided.set(name, this.#clockError);
      return;
    }
    try {
      const after = await make();
      this.decided.set(name, {
        before,
        after,
        reason: this.#hasKey(before) ? reason : `${reason}, through the CSR API`,
      });
      this.#node = withMaterials(this.#node, [after]);
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      const fix = error instanceof ApiError && error.status === 401 ? REJOIN_FIX : error.fix;
      this.decided.set(name, { message: `cannot renew ${name}: ${error.message}`, fix });
    }
  }

  /** Signs locally if the CA's key is here, and otherwise through the CSR API, where a dry run returns `before`. */
  async #successor(
    before: Credential,
    identity: Identity,
    validity: number | undefined,
    token: string | undefined,
  ): Promise<Credential> {
    const node = this.#node;
    const { now, keepKey, keyType } = this.#request;
    const { dryRun, csrTimeout: timeout, progress } = this.#options;
    const key = await nextKey(node, before, { keepKey: keepKey?.(before), keyType });
    const authority = find(node, "authority", before.authority);
    if (authority && canSign(authority)) {
      const usual = before.renewer === "kubelet" ? signingDurationOf(node) : undefined;
      const asked = validity ?? usual ?? this.#request.validity?.(before) ?? YEAR;
      const lifetime = this.#clockError ? lifetimeWithDoubtfulClock(before, asked, now) : asked;
      const certificate = issue({ identity, key, validity: lifetime, now }, authority);
      return { ...before, certificate, key, chain: chainFor(certificate, before.chain, authority, now) };
    }
    if (validity !== undefined && validity < SHORTEST_SIGNED) {
      throw new KubetrustError("the CSR API does not issue certificates for less than 10m", {
        fix: "give a longer --validity",
        failure: "refused",
      });
    }
    const client = this.#open(token);
    if (dryRun) return before;
    const order = { key, identity, validity, timeout, progress };
    const after = await requestKubeletCredential(client, before, {
      ...order,
      usage: kubeletUsage(this.#node, before),
    }).finally(() => client.close());
    this.warnings.push(...lifetimeWarnings(after, validity));
    return after;
  }

  #open(token: string | undefined): ApiClient {
    const kubeconfig = this.#node.clients.find(({ consumer }) => consumer === "kubelet");
    if (kubeconfig && token !== undefined) return new ApiClient({ ...serverOf(this.#node, kubeconfig), token });
    const credential = kubeletCredential(this.#node);
    const now = new Date();
    const defect = credential && defectOf(credential, undefined, now);
    if (defect) {
      // A token helps if the signer's clock was ahead, and not if this machine's is behind.
      const fix = now < credential.certificate.notBefore ? ifClockIsRight(REJOIN_FIX) : REJOIN_FIX;
      throw new KubetrustError(`the kubelet can't authenticate a CSR with its own certificate, as ${defect}`, {
        fix,
        failure: "api-denied",
      });
    }
    return nodeClient(this.#node, "kubelet");
  }

  /** The signer may use a CA that the API server does not trust, and its certificate would lock this node out. */
  async #requireAccepted(after: Credential): Promise<void> {
    const client = nodeClient(withMaterials(this.#node, [after]), "kubelet");
    try {
      await client.text({ method: "GET", path: "/api", action: "use the new certificate" });
    } catch (error) {
      if (!(error instanceof ApiError && error.status === 401)) throw error;
      throw new KubetrustError(`the API server refuses the new certificate, from "${after.certificate.issuer}"`, {
        fix: "the controller-manager signs with a CA that is not in --client-ca-file; run kubetrust doctor there",
        failure: "api-denied",
      });
    } finally {
      client.close();
    }
  }

  /**
   * The addresses in the Node's status, which the API server and metrics-server dial, and those in the node's files.
   */
  async #addresses(name: string): Promise<San[]> {
    const stored = addressesOf(this.#node);
    // A client certificate that this plan has drafted is not signed yet. A node that can sign it has admin.conf too.
    const role = kubeletCredential(this.#node)?.certificate.draft ? "administrator" : "kubelet";
    try {
      const client = nodeClient(this.#node, role);
      const object = await client.get(NODES, { name }).finally(() => client.close());
      const listed = listAt(object, "status", "addresses").flatMap((each) => stringAt(each, "address") ?? []);
      return [...listed.map(parseSan), ...stored];
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      const { roles } = this.#node;
      const isOutage = [roles.apiServer, roles.admin].some((each) => {
        const credential = find(this.#node, "credential", each);
        return credential !== undefined && credential.certificate.notAfter < this.#request.now;
      });
      const why = isOutage
        ? ", as is normal while the control plane's certificates are expired"
        : `, as the API server could not be asked for others: ${error.message}`;
      this.#options.progress?.(`${roles.kubeletServing} gets its addresses from this node's files${why}`);
      return stored;
    }
  }
}

function lifetimeWarnings({ name, certificate }: Credential, asked: number | undefined): Notice[] {
  const given = Math.ceil((certificate.notAfter.getTime() - Date.now()) / SECOND) * SECOND;
  if (asked === undefined || Math.abs(given - asked) < SIGNER_TOLERANCE) return [];
  return [
    {
      message: `the cluster gave ${name} ${formatDuration(given)}, and not the ${formatDuration(asked)} that was asked for`,
      fix: `on each control-plane node, run: kubetrust renew --if-due --kubelet-validity ${formatDuration(asked)}`,
    },
  ];
}

function servingWarnings({ name, certificate, renewer }: Credential, hasKey: boolean): Notice[] {
  const noAddress = {
    message: `${name} names no IP address, and most clients dial a kubelet by one`,
    fix: `kubetrust renew ${name} --add-san ADDRESS`,
  };
  const unattended = {
    message: `nothing on this node renews ${name}, which expires at ${formatTime(certificate.notAfter)}`,
    fix: "run this again before then, or set serverTLSBootstrap: true for the kubelet and have its requests approved",
  };
  return [
    ...(certificate.sans.some(({ type }) => type === "ip") ? [] : [noAddress]),
    ...(hasKey || renewer === "kubelet" ? [] : [unattended]),
  ];
}
