// The shape and limits of a node's report. Whoever is root on any node can write one, so nothing else is assumed.
import * as z from "zod/mini";
import { parseJson } from "../../../system/kube/transport.ts";

export interface NodeReport {
  /** The layout's name, on a node whose distribution keeps its CAs to itself. */
  keeper?: string | undefined;
  /** Each is DER in base64. The other fields refer to them by index. */
  certificates: string[];
  materials: {
    kind: "authority" | "credential" | "bundle";
    name: string;
    path: string;
    entry?: string | undefined;
    certificates: number[];
    /** Where the node has the private key of the first certificate. */
    keyPath?: string | undefined;
    /** The URI of a CA's key in an HSM or Vault, without its query. */
    signer?: string | undefined;
    renewer?: "kubetrust" | "kubelet" | "distribution" | "external" | "nobody" | undefined;
  }[];
  /** The public halves of the service-account keys. */
  tokenKeys: { path: string; publicKey: string; isPrivate: boolean }[];
  links: {
    presenter: string;
    credential: string;
    verifier: string;
    bundle: string;
    usage: "server" | "client";
    name?: string | undefined;
  }[];
  contexts: { server: string; bundle?: string | undefined; credential?: string | undefined }[];
  damage: { path: string; code: "missing" | "unreadable" | "key-mismatch" | "malformed-pem" }[];
  issued: { certificate: number; how: string }[];
  /** How many records of people's certificates were left out, or null if the node could not read them. */
  omitted: number | null;
}

const text = z.string().check(z.maxLength(512));
const index = z.int().check(z.nonnegative());
const list = <T extends z.ZodMiniType>(item: T, most = 200): z.ZodMiniArray<T> =>
  z.array(item).check(z.maxLength(most));

const REPORT: z.ZodMiniType<NodeReport> = z.object({
  keeper: z.optional(z.string().check(z.maxLength(64))),
  certificates: list(z.string().check(z.maxLength(16_384)), 1000),
  materials: list(
    z.object({
      kind: z.enum(["authority", "credential", "bundle"]),
      name: text,
      path: text,
      entry: z.optional(text),
      certificates: list(index),
      keyPath: z.optional(text),
      signer: z.optional(text),
      renewer: z.optional(z.enum(["kubetrust", "kubelet", "distribution", "external", "nobody"])),
    }),
  ),
  tokenKeys: list(z.object({ path: text, publicKey: z.string().check(z.maxLength(4096)), isPrivate: z.boolean() })),
  links: list(
    z.object({
      presenter: text,
      credential: text,
      verifier: text,
      bundle: text,
      usage: z.enum(["server", "client"]),
      name: z.optional(text),
    }),
  ),
  contexts: list(z.object({ server: text, bundle: z.optional(text), credential: z.optional(text) })),
  damage: list(z.object({ path: text, code: z.enum(["missing", "unreadable", "key-mismatch", "malformed-pem"]) })),
  issued: list(z.object({ certificate: index, how: text }), 1000),
  omitted: z.nullable(index),
});

/** Each place of a certificate becomes a row, so a small report must not be able to name very many. */
const MAX_PLACES = 3000;

/** Returns undefined if the content is not a report of version 1 within the limits. */
export function parseReport(content: string): NodeReport | undefined {
  const { data } = REPORT.safeParse(parseJson(content));
  const places = data?.materials.reduce((sum, { certificates }) => sum + certificates.length, 0) ?? 0;
  return places <= MAX_PLACES ? data : undefined;
}
