// The three messages of one connection: the service's challenge, the worker's signed request, and the answer.
// Each is one line of JSON. docs/reference/worker-recovery.md describes the format.

import type { KeyObject } from "node:crypto";
import { type FlattenedJWSInput, flattenedVerify, GeneralSign } from "jose";
import { KubetrustError } from "../../../core/base/errors.ts";
import { printable } from "../../../core/base/text.ts";
import { listAt, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { type Certificate, parseCertificates } from "../../../core/x509/certificate.ts";
import { describeKey, keyId } from "../../../core/x509/key.ts";

const VERSION = 1;
/** This keeps the signature of a request from passing for any other signature by a kubelet's key. */
const TYPE = "kubetrust-recovery+json";

export const MAX_MESSAGE_BYTES: number = 32 * 1024;
/** The worker signs with each key that may be the recorded one. */
export const MAX_SIGNATURES = 12;

export interface Challenge {
  readonly challenge: string;
  /** The control plane's time, by which the worker's certificate is valid or not. */
  readonly time: Date;
}

export interface WorkerRequest {
  readonly challenge: string;
  /** The kubelet's latest client certificate. */
  readonly certificate: Certificate;
  /** A PKCS#10 request in PEM. Without it, the worker asks only to have `certificate` recorded. */
  readonly csr?: string | undefined;
}

/** A request as it was received. Nothing in it counts until `isSignedBy` has been asked. */
export interface SignedRequest extends WorkerRequest {
  isSignedBy(certificate: Certificate): Promise<boolean>;
}

export type Answer =
  | { readonly result: "recorded" }
  /** `certificates` is the new certificate in PEM, and then the CAs that may lead to one that the worker trusts. */
  | { readonly result: "recovered"; readonly certificates: string }
  | { readonly result: "refused"; readonly message?: string | undefined; readonly fix?: string | undefined };

function encode(message: object): string {
  return `${JSON.stringify({ version: VERSION, ...message })}\n`;
}

function parseJson(text: string, what: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    throw new KubetrustError(`${what} is not JSON`);
  }
}

function requireVersion(message: unknown, what: string): unknown {
  const version = valueAt(message, "version");
  if (version === VERSION) return message;
  if (typeof version !== "number") throw new KubetrustError(`${what} has no version`);
  throw new KubetrustError(`${what} has format version ${version}, and this kubetrust reads version ${VERSION}`, {
    fix: "run the same kubetrust on the worker and on the control plane",
  });
}

function field(message: unknown, name: string, what: string): string {
  const value = stringAt(message, name);
  if (value === undefined) throw new KubetrustError(`${what} has no ${name}`);
  return value;
}

function algorithmOf(key: KeyObject): string {
  if (key.asymmetricKeyType === "rsa") return "PS256";
  const type = describeKey(key);
  const known = { "ECDSA-P256": "ES256", "ECDSA-P384": "ES384", "ECDSA-P521": "ES512", ed25519: "EdDSA" }[type];
  if (!known) throw new KubetrustError(`cannot sign a recovery request with a key of type ${type}`);
  return known;
}

export function encodeChallenge(challenge: Challenge): string {
  return encode(challenge);
}

export function decodeChallenge(line: string): Challenge {
  const what = "the challenge";
  const message = requireVersion(parseJson(line, what), what);
  const time = new Date(field(message, "time", what));
  if (Number.isNaN(time.getTime())) throw new KubetrustError(`${what} has no time`);
  return { challenge: field(message, "challenge", what), time };
}

/** A JWS in the general JSON form, with one signature for each key. */
export async function encodeRequest(request: WorkerRequest, keys: readonly KeyObject[]): Promise<string> {
  const signing = new GeneralSign(Buffer.from(encode({ ...request, certificate: request.certificate.pem })));
  for (const key of keys) {
    signing
      .addSignature(key)
      .setProtectedHeader({ alg: algorithmOf(key), typ: TYPE })
      .setUnprotectedHeader({ kid: keyId(key) });
  }
  return `${JSON.stringify(await signing.sign())}\n`;
}

export function decodeRequest(line: string): SignedRequest {
  const what = "the request";
  const jws = parseJson(line, what);
  const [payload, signatures] = [field(jws, "payload", what), listAt(jws, "signatures").slice(0, MAX_SIGNATURES)];
  const message = requireVersion(parseJson(Buffer.from(payload, "base64url").toString(), what), what);
  const [certificate, another] = field(message, "certificate", what).split(/(?<=-----END CERTIFICATE-----\n)/);
  if (another !== undefined) throw new KubetrustError(`${what} has more than one certificate`);

  async function isSignedBy({ keyId: id, publicKey }: Certificate): Promise<boolean> {
    const signature = signatures.find((each) => stringAt(each, "header", "kid") === id);
    const input: FlattenedJWSInput = {
      payload,
      protected: stringAt(signature, "protected") ?? "",
      signature: stringAt(signature, "signature") ?? "",
    };
    try {
      const { protectedHeader } = await flattenedVerify(input, publicKey, { algorithms: [algorithmOf(publicKey)] });
      return protectedHeader?.typ === TYPE;
    } catch {
      return false;
    }
  }

  return {
    challenge: field(message, "challenge", what),
    certificate: parseCertificates(certificate ?? "", what)[0],
    csr: stringAt(message, "csr"),
    isSignedBy,
  };
}

export function encodeAnswer(answer: Answer): string {
  return encode(answer);
}

export function decodeAnswer(line: string): Answer {
  const what = "the answer";
  const message = requireVersion(parseJson(line, what), what);
  const result = field(message, "result", what);
  if (result === "recorded") return { result };
  if (result === "recovered") return { result, certificates: field(message, "certificates", what) };
  const [text, fix] = ["message", "fix"].map((name) => stringAt(message, name)).map((each) => each && printable(each));
  return { result: "refused", message: text, fix };
}
