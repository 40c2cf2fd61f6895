import { parseServer } from "../../core/kubeconfig/read.ts";
import { orderFindings } from "../../core/trust/findings.ts";
import type { Link } from "../../core/trust/model.ts";
import type { Client } from "../../system/layouts/clients.ts";
import type { DoctorReport } from "./examine.ts";
import type { Evidence } from "./plan/explain.ts";
import type { LogMatch } from "./plan/log-scan.ts";

/** The faults that the peer reports only as a refusal, without the cause. */
const REFUSALS = ["unknown-authority", "expired", "not-yet-valid", "wrong-usage", "invalid-chain"];
const PORTS: Readonly<Record<string, string>> = { 2379: "etcd", 2380: "etcd", 10250: "kubelet" };

/**
 * Finds what this node's files say about one error. The log may be from another machine, so every detail must match.
 */
export function evidenceFor(match: LogMatch, { graph, diagnoses }: DoctorReport): Pick<Evidence, "findings" | "files"> {
  const { symptom, program, server, name, webhook, ofClient } = match;
  if (webhook || program === "curl" || program === "openssl") return {};
  const endpoint = server && URL.canParse(`https://${server}`) ? parseServer(server) : undefined;
  const isProgram = (party: string): boolean =>
    !program || party === program || (["kubectl", "kubeadm"].includes(program) && party.endsWith("admin.conf"));
  const dials = ({ cluster }: Client): boolean =>
    !server || URL.parse(cluster.server)?.host === server.replace(/:443$/, "");
  const clients = graph.clients.filter((client) => isProgram(client.consumer ?? client.name) && dials(client));

  const isRefused = symptom.remote || symptom.code === "unauthorized" || match.error.includes("bootstrap client");
  const fits = (link: Link): boolean => {
    if (isRefused) return isProgram(link.presenter);
    if (!isProgram(link.verifier) || (name !== undefined && link.name !== name)) return false;
    if (ofClient) return link.usage !== "server";
    if (!endpoint) return true;
    const presenter = PORTS[endpoint.port];
    if (presenter) return link.presenter === presenter && (link.name ?? endpoint.host) === endpoint.host;
    return link.usage === "server" && clients.some(({ bundle }) => bundle === link.bundle);
  };
  const codes = ["refused-by-peer", "unauthorized"].includes(symptom.code) ? REFUSALS : [symptom.code];
  const findings = diagnoses.filter(
    ({ code, links = [], severity }) =>
      severity === "error" &&
      (codes.includes(code) || (code === "malformed-pem" && symptom.code === "unreadable")) &&
      (links.length === 0 ? !server : links.some(fits)),
  );
  const usesKubeconfig = (program || server) && !ofClient && !PORTS[endpoint?.port ?? 0];
  return { findings: orderFindings(findings), files: usesKubeconfig ? clients.map(({ path }) => path) : [] };
}
