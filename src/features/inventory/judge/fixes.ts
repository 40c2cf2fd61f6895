// The fixes that `doctor --cluster` prints.
import { groupBy } from "../../../core/base/group.ts";
import { shellQuote } from "../../../core/base/text.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { coversHost } from "../../../core/x509/names.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import { hasOwnIssuer, isOwnCa } from "../../webhook/plan/authority.ts";
import { DEFAULT_CA_SECRET } from "../../webhook/plan/settings.ts";
import type { WebhookTarget } from "../../webhook/plan/targets.ts";
import { isIssuedBy } from "../graph/anchors.ts";
import {
  type CaBundle,
  type ClusterGraph,
  type Holder,
  holdingsOf,
  type KeyPairSecret,
  type Origin,
} from "../graph/model.ts";
import type { Judging } from "./problems.ts";

export const onNode = (node: string | undefined, command: string): string => `on the node ${node}, run: ${command}`;

export class Fixes {
  readonly #graph: ClusterGraph;
  readonly #judging: Judging;
  /** The CAs that a Secret can sign with, by namespace. */
  readonly #signers: Map<string, { holder: Holder; certificate: Certificate }[]>;

  constructor(graph: ClusterGraph, judging: Judging) {
    this.#graph = graph;
    this.#judging = judging;
    const signers = [...holdingsOf(graph)].flatMap(({ material, origin: { holder, keyField } }) =>
      material.kind === "authority" && holder.source === "secret" && (keyField === "ca.key" || keyField === "tls.key")
        ? [{ holder, certificate: material.certificate }]
        : [],
    );
    this.#signers = groupBy(signers, ({ holder }) => holder.namespace ?? "");
  }

  /** A command line of kubectl or kubetrust that reaches the cluster which was examined. */
  command(...words: readonly string[]): string {
    return [...words, ...(this.#judging.clusterFlags ?? [])].map(shellQuote).join(" ");
  }

  /** For a certificate in a Secret or ConfigMap that no webhook is known to serve. */
  ofObject({ holder, field, entry, renewedBy }: Pick<Origin, "holder" | "field" | "entry" | "renewedBy">): string {
    const { namespace = "", name, title } = holder;
    const pair = this.#graph.pairs.get(title);
    const managed = this.#ofManager(holder, pair?.managedBy);
    if (managed) return managed;
    if (holder.isClusterApi && entry === undefined) {
      if (pair?.fault)
        return "store the certificate and key of one of that cluster's control-plane nodes, the signing CA first";
      return "Cluster API never renews a CA: on that cluster's control plane run kubetrust rotate-ca all --extend --management-kubeconfig FILE";
    }
    if (renewedBy === "kube-controller-manager" || renewedBy === "kube-apiserver" || renewedBy === "rotate-ca")
      return "it copies the control plane's files; on a control-plane node, run: kubetrust doctor";
    if (renewedBy !== undefined && renewedBy !== "nobody") return `see why ${renewedBy} does not renew it`;
    if (entry !== undefined)
      return `store a new kubeconfig in ${field}; kubetrust kubeconfig renew reissues one of this cluster`;
    if (!pair?.isTlsType) return `store a current certificate in ${field}, or remove it if nothing uses it`;
    const create = this.command(
      "kubectl",
      "create",
      "secret",
      "tls",
      "-n",
      namespace,
      name,
      "--cert",
      "tls.crt",
      "--key",
      "tls.key",
    );
    const apply = this.command("kubectl", "apply", "--server-side", "--force-conflicts", "-f", "-");
    return `store a new pair: ${create} --dry-run=client -o yaml | ${apply}`;
  }

  #ofManager({ namespace = "", name }: Holder, manager: string | undefined): string | undefined {
    if (manager === "cert-manager")
      return `see why it is not renewed: ${this.command("kubectl", "describe", "certificates", "-n", namespace)}`;
    if (manager === "service-ca")
      return `have service-ca issue it again: ${this.command("kubectl", "delete", "secret", "-n", namespace, name)}`;
    if (manager !== "kubetrust") return undefined;
    return `check that its WebhookCertificate is ready or its renewer is running: ${this.command("kubectl", "get", "events", "-n", namespace)}`;
  }

  /** For a caBundle, or for the Secret that its server serves from. `isShared` if another Service serves from it too. */
  ofWebhook(bundle: CaBundle, secret: Pick<Holder, "name" | "title"> | undefined, isShared = false): string {
    const { service, injector, unverified, host } = bundle.target;
    const [namespace, name] = service?.split("/") ?? [];
    const pair = this.#graph.pairs.get(secret?.title ?? "");
    const isManaged =
      pair && (pair.declaredBy !== undefined || pair.managedBy === "cert-manager" || pair.managedBy === "service-ca");
    if (injector && !pair?.fault)
      return `${injector} should inject this caBundle: check that it is running, and read its log`;
    if (unverified) return "give the server a certificate from a CA, and set caBundle instead of that field";
    if (!namespace || !name) return `set caBundle to the CA that signs for ${host}, in base64`;
    if (isManaged && !pair.fault && pair.declaredBy === undefined)
      return `have ${pair.managedBy} inject this caBundle, or set it to the ca.crt of the Secret ${pair.holder.name}`;
    const managed = isManaged ? this.#ofManager(pair.holder, pair.managedBy) : undefined;
    if (managed) return managed;
    const ensure = ["kubetrust", "webhook", "ensure", "-n", namespace, "--service", name];
    // Without the Secret that the server mounts, the command would issue a certificate that nobody serves.
    if (!secret) return `${this.command(...ensure)} --secret SECRET, with the Secret that the server mounts`;
    if (
      !pair &&
      this.#graph.backends.get(service ?? "")?.mounts.find((each) => each.secret === secret.name)?.isMissing !== true
    )
      return `the server keeps its certificate under keys of its own in the Secret ${secret.name}: have it issue a new one, and set caBundle to its CA`;
    const clear = pair && isRefusedByEnsure(pair, bundle.target);
    if (clear && isShared)
      return `give the Service ${service} a Secret of its own, and run: ${this.command(...ensure)} --secret SECRET`;
    const isCertgen =
      pair?.managedBy === "kube-webhook-certgen" || bundle.certificates.some(({ subject }) => subject === "O=nil1");
    const takeOver = isCertgen || pair?.certificates[0]?.isCA ? ["--take-over"] : [];
    const command = this.command(
      ...ensure,
      "--secret",
      secret.name,
      ...this.#caSecret(namespace, bundle, pair),
      ...takeOver,
    );
    return clear ? `${this.#clear(pair)} && ${command}` : command;
  }

  /** Names the Secret of the CA that is in use, so that the fix does not bring in another CA. */
  #caSecret(namespace: string, bundle: CaBundle, pair: KeyPairSecret | undefined): string[] {
    const [leaf] = pair?.certificates ?? [];
    const usable = (this.#signers.get(namespace) ?? []).filter(
      ({ holder, certificate }) =>
        holder !== pair?.holder && (isOwnCa(certificate) || !timeFault(certificate, this.#judging.now)),
    );
    const signer =
      usable.find(({ certificate }) => bundle.certificates.some((each) => each.equals(certificate))) ??
      usable.find(({ certificate }) => leaf && isIssuedBy(leaf, certificate));
    return signer && signer.holder.name !== DEFAULT_CA_SECRET ? ["--ca-secret", signer.holder.name] : [];
  }

  /** Saves the Secret to a new file, and then empties its pair. */
  #clear({ holder: { namespace = "", name }, fields }: KeyPairSecret): string {
    const save = this.command("kubectl", "get", "secret", "-n", namespace, name, "-o", "yaml");
    const patch = JSON.stringify({ data: { [fields.certificate]: "", [fields.key]: "" } });
    const file = shellQuote(`${namespace}-${name}.XXXXXX`);
    return `${save} >"$(mktemp ${file})" && ${this.command("kubectl", "patch", "secret", "-n", namespace, name, "-p", patch)}`;
  }
}

/** `webhook ensure` does not overwrite a key or a certificate that it can't tell to be this Service's. */
function isRefusedByEnsure(
  { certificates: [leaf], authorities, hasKey }: KeyPairSecret,
  { host }: WebhookTarget,
): boolean {
  return leaf ? !coversHost(leaf.sans, host) && !hasOwnIssuer(leaf) : hasKey && !authorities.some(isOwnCa);
}
