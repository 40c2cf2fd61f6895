// Turns an error found in a log into its cause and fix.
import { formatDuration } from "../../../core/base/duration.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { addNameAdvice, adviceFor, type Distribution, RENEW_ADVICE } from "../../../core/trust/distribution.ts";
import type { Finding } from "../../../core/trust/findings.ts";
import type { LogMatch } from "./log-scan.ts";

/** One group of lines. This is what `explain -o json` prints. */
export interface Explanation {
  readonly code: string;
  readonly error: string;
  readonly count: number;
  readonly firstLine: number;
  readonly program: string | undefined;
  readonly server: string | undefined;
  readonly cause: string;
  /** Each line is an alternative fix or a step of one. */
  readonly fix: readonly string[];
  /** What `doctor` finds on this node that causes such an error. */
  readonly findings: readonly Finding[];
  /** The kubeconfigs on this node that the failed connection may have used. */
  readonly files: readonly string[];
}

export interface Evidence {
  readonly distribution?: Distribution | undefined;
  readonly findings?: readonly Finding[];
  readonly files?: readonly string[];
}

export function explain(match: LogMatch, { distribution, findings = [], files = [] }: Evidence): Explanation {
  const { symptom, error, count, firstLine, program, server, gap, webhook } = match;
  const cause = [
    ...(webhook ? [`The API server could not call the webhook ${webhook}.`] : []),
    symptom.cause,
    ...(gap === undefined ? [] : [`The gap was ${formatDuration(gap)}.`]),
  ].join(" ");
  const fix = findings.length > 0 ? [...new Set(findings.map((each) => each.fix))] : fixOf(match, distribution, files);
  return { code: symptom.code, error, count, firstLine, program, server, cause, fix, findings, files };
}

function fixOf(match: LogMatch, distribution: Distribution | undefined, files: readonly string[]): string[] {
  const { symptom, webhook, server, name = "NAME", ofClient, program } = match;
  if (symptom.fix) return [symptom.fix];
  if (webhook) {
    return [
      "the webhook's certificate must be current, name SERVICE.NAMESPACE.svc and chain to its caBundle; " +
        "this ensures all three: kubetrust webhook ensure --namespace NAMESPACE --service SERVICE",
    ];
  }
  if (symptom.code === "expired") return adviceFor(RENEW_ADVICE, distribution);
  if (server?.endsWith(":10250")) {
    return [
      "the kubelet's certificate is self-signed by default: set serverTLSBootstrap: true, and approve its request",
    ];
  }
  const isEtcd = program === "etcd" || /:23(79|80)$/.test(server ?? "");
  if (symptom.code === "name-mismatch") {
    const leaf = server?.endsWith(":2379") ? "etcd-server" : "etcd-peer";
    return isEtcd
      ? [`on that member, run: kubetrust renew ${leaf} --add-san ${shellQuote(name)}`]
      : adviceFor(addNameAdvice(shellQuote(name)), distribution);
  }
  if (isEtcd) return ["etcd has a CA of its own, the same on every member; on each of them, run: kubetrust doctor"];
  if (ofClient)
    return ["the client's certificate is from another CA than the server trusts for clients: give it a new one"];
  if (program === "curl" || program === "openssl" || !/x509|unknown authority/.test(match.error)) {
    return [
      "give the client the server's CA (curl --cacert, openssl -CAfile, NODE_EXTRA_CA_CERTS), and have the server send its chain",
    ];
  }
  const file = shellQuote(files[0] ?? "FILE");
  return [
    `name the missing CA: kubetrust doctor --kubeconfig ${file}`,
    `add it: kubetrust kubeconfig sync ${file} --ca CA_FILE`,
    "the host's trust store does not help: a kubeconfig with CA data trusts nothing else",
  ];
}
