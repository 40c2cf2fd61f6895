// Judges each caBundle against the certificate that its server presents, or else the one in the server's Secret.
import type { Finding, Unchecked } from "../../../core/trust/findings.ts";
import { faultsBetween } from "../../../core/trust/links.ts";
import { type Credential, find, type Link } from "../../../core/trust/model.ts";
import { parsePem } from "../../../core/x509/pem.ts";
import { describeTarget } from "../../webhook/plan/targets.ts";
import { API_SERVER, isIssuedBy } from "../graph/anchors.ts";
import type { CaBundle, ClusterGraph } from "../graph/model.ts";
import { type ServingSecret, servedName, servingSecrets } from "../graph/serving.ts";
import type { Fixes } from "./fixes.ts";
import { expiryProblems, findingsOf, guarded, type Judging, lastToExpire, type Problem } from "./problems.ts";

export interface WebhookVerdict {
  /** These explain others, so they are reported first. */
  readonly causes: Finding[];
  readonly findings: Finding[];
  readonly unchecked: Unchecked[];
  /** The fix for each Secret that a webhook serves from, by its title. */
  readonly served: Map<string, () => string>;
}

/** A pod may need other Secrets too, and a certificate must not be written in place of a missing password. */
const SERVING_NAME = /tls|cert|webhook|serving|admission/;

export function judgeWebhooks(graph: ClusterGraph, fixes: Fixes, judging: Judging): WebhookVerdict {
  const verdict: WebhookVerdict = { causes: [], findings: [], unchecked: [], served: new Map() };
  const secretsOf = servingSecrets(graph);
  const candidates = new Map(graph.caBundles.map((bundle) => [bundle, secretsOf(bundle)]));
  const services = new Map<string, Set<string | undefined>>();
  for (const [{ target }, secrets] of candidates)
    for (const { holder } of secrets)
      services.set(holder.title, (services.get(holder.title) ?? new Set()).add(target.service));

  for (const [bundle, secrets] of candidates) {
    const { target } = bundle;
    const subject = describeTarget(target);
    verdict.causes.push(...contestedTarget(graph, bundle, fixes));
    // The server presents only one of these certificates, and it is not known which.
    const [best] = secrets
      .map((secret) => ({ ...secret, problems: storedProblems(graph, bundle, secret, judging) }))
      .sort((a, b) => errorsIn(graph, a) - errorsIn(graph, b));
    const mounts = graph.backends.get(target.service ?? "")?.mounts ?? [];
    const absent = best
      ? undefined
      : mounts.find(({ secret, isMissing }) => isMissing && SERVING_NAME.test(secret))?.secret;
    const secret =
      best?.holder ??
      (absent === undefined ? undefined : { name: absent, title: `Secret ${target.service?.split("/")[0]}/${absent}` });
    const fix = (): string => fixes.ofWebhook(bundle, secret, (services.get(secret?.title ?? "")?.size ?? 0) > 1);
    if (best) verdict.served.set(best.holder.title, fix);
    else if (secret) {
      const message = `it does not exist, so the pods that mount it can't serve ${target.host}`;
      verdict.findings.push(...findingsOf(secret.title, [{ code: "missing", message }], fix));
    }

    const own = ownProblems(bundle);
    const presented = find(graph, "credential", servedName(target));
    const stored = find(graph, "credential", best?.credential);
    const isOutdated = presented && stored && !presented.certificate.equals(stored.certificate);
    if (own) verdict.findings.push(...findingsOf(subject, own, fix));
    else if (bundle.certificates.length === 0) {
      verdict.unchecked.push({
        subject,
        reason: "it has no caBundle, so it relies on the trust store of the API server's host",
      });
    } else if (best || !presented) {
      const longest = lastToExpire(bundle.certificates);
      const problems = stored && best ? best.problems : longest ? expiryProblems(longest, judging) : [];
      verdict.findings.push(...findingsOf(subject, problems, fix));
      if (!secret)
        verdict.unchecked.push({
          subject,
          reason: `no Secret was found from which ${target.host} serves, so only its caBundle's dates were checked`,
        });
    }
    if (!presented || own || bundle.certificates.length === 0 || (stored && !isOutdated)) continue;
    const address = graph.origins.get(presented.name)?.field;
    const live = linkProblems(graph, bundle, presented, `that ${address} presents`, judging);
    if (!stored || !best)
      verdict.findings.push(
        ...findingsOf(
          subject,
          [...live, ...expiryProblems(presented.certificate, judging).filter(({ severity }) => severity)],
          fix,
        ),
      );
    else verdict.findings.push(outdatedServer(bundle, best, live));
  }
  return verdict;
}

function errorsIn(graph: ClusterGraph, { holder, problems }: ServingSecret & { problems: readonly Problem[] }): number {
  return (
    problems.filter(({ severity }) => severity !== "warning").length + (graph.pairs.get(holder.title)?.fault ? 1 : 0)
  );
}

/** The problems that a caBundle has whatever its server presents. */
function ownProblems({ target, certificates, damage }: CaBundle): Problem[] | undefined {
  if (damage) return [{ code: "unreadable", message: damage }];
  const blocks = certificates.length > 0 ? parsePem(Buffer.from(target.caBundle, "base64"), "its caBundle") : [];
  const flaw = blocks.find((block) => block.flaw)?.flaw;
  if (flaw) return [{ code: "malformed-pem", message: `Kubernetes ignores a certificate in its caBundle: ${flaw}` }];
  if (target.unverified) {
    const message = `the API server does not verify ${target.host}, as insecureSkipTLSVerify is set`;
    return [{ code: "insecure-skip-verify", severity: "warning", message }];
  }
  // Without a caBundle the API server trusts the public CAs, which may sign for a URL but never for a Service.
  if (certificates.length > 0 || !target.host.endsWith(".svc")) return undefined;
  return [{ code: "missing", message: `it has no caBundle, so the API server cannot verify ${target.host}` }];
}

function storedProblems(
  graph: ClusterGraph,
  bundle: CaBundle,
  { holder, credential }: ServingSecret,
  judging: Judging,
): Problem[] {
  const stored = find(graph, "credential", credential);
  return stored ? linkProblems(graph, bundle, stored, `that the Secret ${holder.name} holds`, judging) : [];
}

function linkProblems(
  graph: ClusterGraph,
  bundle: CaBundle,
  credential: Credential,
  which: string,
  judging: Judging,
): Problem[] {
  const { host } = bundle.target;
  const link: Link = {
    presenter: host,
    credential: credential.name,
    verifier: API_SERVER,
    bundle: bundle.name,
    usage: "server",
    name: host,
  };
  return guarded(() => {
    const faults = faultsBetween(link, credential, graph.materials.get(bundle.name), judging.now);
    if (faults.length > 0) {
      return faults.map(({ code, message }) => ({
        code,
        message: `the API server refuses the certificate ${which} for ${host}: ${message}`,
      }));
    }
    const sent = [credential.certificate, ...credential.chain];
    const anchor = lastToExpire(
      bundle.certificates.filter((root) => sent.some((each) => each.equals(root) || isIssuedBy(each, root))),
    );
    return anchor ? expiryProblems(anchor, judging) : [];
  });
}

function outdatedServer({ target }: CaBundle, { holder }: ServingSecret, live: readonly Problem[]): Finding {
  const refusal = live.find(({ severity }) => severity !== "warning");
  return {
    code: "stale-in-memory",
    severity: refusal ? "error" : "warning",
    subject: describeTarget(target),
    message: `${target.host} serves a different certificate from the one in the Secret ${holder.name}${refusal ? `, and ${refusal.message}` : ""}`,
    fix: `a mounted Secret is updated within two minutes; if this persists, restart the pods of the Service ${target.service}`,
  };
}

/** kubetrust never takes a caBundle from cainjector, which would write it back, so `takeOver` does not help. */
function contestedTarget(graph: ClusterGraph, { target }: CaBundle, fixes: Fixes): Finding[] {
  const declared = graph.declared.get(target.service ?? "");
  if (declared === undefined || target.injector !== "cert-manager") return [];
  const marks = Object.keys(target.annotations).filter((key) => key.startsWith("cert-manager.io/inject-"));
  const problem = {
    code: "other-injector",
    message: `cert-manager's cainjector owns this caBundle, so the WebhookCertificate ${declared} can't keep it, even with takeOver`,
  };
  const words = ["kubectl", "annotate", target.kind.toLowerCase(), target.name, ...marks.map((key) => `${key}-`)];
  return findingsOf(describeTarget(target), [problem], () => fixes.command(...words));
}
