import type { Distribution } from "../../../core/trust/distribution.ts";
import { SYMPTOMS, type Symptom } from "./symptoms.ts";

/** All the lines of a log that report one failure. */
export interface LogMatch {
  readonly symptom: Symptom;
  /** Only the matched text is kept, as the rest of the line may hold a token. */
  readonly error: string;
  /** The program that printed it. */
  readonly program: string | undefined;
  /** The host and port that were dialled. */
  readonly server: string | undefined;
  /** The name that the certificate had to be valid for. */
  readonly name: string | undefined;
  /** The admission or conversion webhook that was called. */
  readonly webhook: string | undefined;
  /** The certificate in question is a client's. */
  readonly ofClient: boolean;
  /** How far the verifier's clock was outside the certificate's dates. */
  readonly gap: number | undefined;
  readonly distribution: Distribution | undefined;
  readonly firstLine: number;
  count: number;
}

export interface LogScan {
  /** The matches, with the most frequent first. */
  readonly sightings: readonly LogMatch[];
  /** Lines that report a TLS failure that is not known here. */
  readonly unrecognised: { readonly count: number; readonly firstLine: number | undefined };
  /** Recognised lines that would have started a group past the limit. */
  readonly leftOut: number;
}

const MAX_GROUPS = 200;
/** Only the two ends of a longer line are read, since Go puts the program first and the error last. */
const MAX_LINE = 32 * 1024;

const TLS_KEYWORDS =
  /x509|tls|ssl|cert|pem|verif|mismatch|violation|invalid_|exceeded|jose|logged in|credentials|pinned|http (re|cl)|alert|wrong.version|too.(long|weak)|critical ext|private key|shared cipher/i;
const LOOKS_LIKE_FAILURE = /\b(x509|tls): |SSL routines|\bERR_(TLS|SSL)_|verify error/;

/** Patterns that identify the program that printed a line, where the journal does not name it. */
const PROGRAMS: readonly (readonly [string, RegExp])[] = [
  ["curl", /\bcurl: \(\d+\)/],
  ["kube-apiserver", /failed calling webhook|conversion webhook for|authentication\.go|error dialing backend|:10250\//],
  ["etcd", /rejected connection|rafthttp|"caller":"(embed|etcdserver)\//],
  ["kubelet", /\b(kubelet\w*|bootstrap|certificate_manager|csi_plugin|eviction_manager)\.go:|kubelet\.conf/],
  ["kubeadm", /error execution phase/],
  ["kubectl", /Unable to connect to the server|You must be logged in|memcache\.go/],
  ["openssl", /verify error:num=|Verify return code|depth lookup/],
];
const DISTRIBUTION_SIGNS: readonly (readonly [Distribution, RegExp])[] = [
  ["canonical", /\bk8sd\b|\bk8s\.kube[\w-]{1,20}\[|\/var\/snap\/k8s\//],
  ["openshift", /\bopenshift\.default\b|\bkubenswrapper\b|\bhypershift\b/],
  ["k3s", /\bk3s\[|\/rancher\/k3s\//],
  ["rke2", /\brke2\[|\/rancher\/rke2\//],
];

function programOf(line: string): string | undefined {
  const unit = /\b(kubelet|kubenswrapper|etcd|kube-[a-z-]{1,20})\[\d+\]:/.exec(line)?.[1];
  if (unit) return unit === "kubenswrapper" ? "kubelet" : unit;
  return PROGRAMS.find(([, sign]) => sign.test(line))?.[0];
}

function serverOf(before: string): string | undefined {
  const addresses =
    /(?:https:\/\/(?:[^\s/@"]{0,500}@)?|\bAddr\\*"?: \\*")((?:[\w.-]{1,253}|\[[\da-f:]{2,45}\])(?::\d{1,5})?)/gi;
  return [...before.matchAll(addresses)].at(-1)?.[1];
}

function recognise(line: string, firstLine: number): LogMatch | undefined {
  for (const symptom of SYMPTOMS) {
    const match = symptom.pattern.exec(line);
    if (!match) continue;
    const { name, at = "", limit = "" } = match.groups ?? {};
    const gap = Math.abs(Date.parse(at) - Date.parse(limit));
    return {
      symptom,
      error: match[0].length > 400 ? `${match[0].slice(0, 200)} … ${match[0].slice(-200)}` : match[0],
      program: programOf(line),
      server: serverOf(line.slice(0, match.index)),
      name,
      webhook: /(?:calling webhook \\*"|conversion webhook for )([\w./-]{1,253})/.exec(line)?.[1],
      ofClient: /authenticate the request|verify client|rejected connection|handshake error from|client cert/.test(
        line,
      ),
      gap: Number.isNaN(gap) ? undefined : gap,
      distribution: DISTRIBUTION_SIGNS.find(([, sign]) => sign.test(line))?.[0],
      firstLine,
      count: 1,
    };
  }
  return undefined;
}

const bothEnds = (line: string): string =>
  line.length > MAX_LINE ? line.slice(0, MAX_LINE / 2) + line.slice(-MAX_LINE / 2) : line;

/** Groups the TLS failures of a text of any size, in a fixed amount of memory. */
export async function scanLog(chunks: AsyncIterable<string> | Iterable<string>): Promise<LogScan> {
  const groups = new Map<string, LogMatch>();
  const unrecognised: { count: number; firstLine: number | undefined } = { count: 0, firstLine: undefined };
  let leftOut = 0;
  let lines = 0;

  const read = (line: string): void => {
    lines++;
    if (!TLS_KEYWORDS.test(line)) return;
    const found = recognise(line, lines);
    if (!found) {
      if (LOOKS_LIKE_FAILURE.test(line) && unrecognised.count++ === 0) unrecognised.firstLine = lines;
      return;
    }
    const { symptom, program, server, name, webhook, ofClient } = found;
    const key = [symptom.code, symptom.cause, program, server, name, webhook, ofClient].join("\n");
    const group = groups.get(key);
    if (group) group.count++;
    else if (groups.size < MAX_GROUPS) groups.set(key, found);
    else leftOut++;
  };

  let rest = "";
  let start = "";
  for await (const chunk of chunks) {
    if (start.length <= MAX_LINE) start += chunk;
    const parts = (rest + chunk).split("\n");
    rest = bothEnds(parts.pop() ?? "");
    for (const line of parts) read(bothEnds(line));
  }
  read(rest);

  // A short error that was pasted from a ticket or a narrow terminal may be wrapped in the middle of its words.
  if (groups.size === 0 && start.length <= MAX_LINE) {
    const unwrapped = recognise(start.replace(/\s+/g, " "), 1) ?? recognise(start.replace(/\r?\n/g, ""), 1);
    if (unwrapped) return { sightings: [unwrapped], unrecognised: { count: 0, firstLine: undefined }, leftOut };
  }
  return { sightings: [...groups.values()].sort((a, b) => b.count - a.count), unrecognised, leftOut };
}
