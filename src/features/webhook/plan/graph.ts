import { type Bundle, type Credential, graphOf, type Link, type TrustGraph } from "../../../core/trust/model.ts";
import type { Plan, Step } from "../../../core/trust/plan.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import type { WebhookStep } from "./model.ts";
import type { KeyPair } from "./secrets.ts";
import type { WebhookSettings } from "./settings.ts";
import { describeTarget, type WebhookTarget } from "./targets.ts";

type Read = (caBundle: string) => readonly Certificate[];

function credentialOf({ namespace, secret }: WebhookSettings, leaf: KeyPair): Credential {
  const at = (key: string): Credential["location"] => ({ path: `secret:${namespace}/${secret}:${key}` });
  return {
    ...leaf,
    kind: "credential",
    name: secret,
    location: at("tls.crt"),
    keyLocation: at("tls.key"),
    renewer: "kubetrust",
  };
}

function bundleOf(target: WebhookTarget, certificates: readonly Certificate[]): Bundle {
  const name = describeTarget(target);
  return { kind: "bundle", name, location: { path: name }, certificates };
}

/**
 * Builds the trust graph of a webhook. The server may present a replaced leaf for the grace period, and an API server
 * may use a replaced bundle for the propagation time.
 */
export function graphFor(
  settings: WebhookSettings,
  leaf: KeyPair | undefined,
  all: readonly WebhookTarget[],
  read: Read,
): TrustGraph {
  const targets = all.filter(({ unverified }) => !unverified);
  const bundles = targets.map((target) => bundleOf(target, read(target.caBundle)));
  const presenter = `Service ${settings.service}`;
  const verifier = (target: WebhookTarget): string => `the API server, for ${describeTarget(target)}`;
  return graphOf(
    leaf ? [credentialOf(settings, leaf), ...bundles] : bundles,
    [
      { name: presenter, reloads: new Map([[settings.secret, settings.grace]]) },
      ...targets.map((target) => ({
        name: verifier(target),
        reloads: new Map([[describeTarget(target), settings.propagation]]),
      })),
    ],
    targets.map(
      (target): Link => ({
        presenter,
        credential: settings.secret,
        verifier: verifier(target),
        bundle: describeTarget(target),
        usage: "server",
        name: target.host,
      }),
    ),
  );
}

export function asPlan(settings: WebhookSettings, moves: readonly WebhookStep[], read: Read): Plan {
  const steps = moves.flatMap((move): Step[] => {
    const { reason } = move;
    if (move.action === "wait") return [move];
    if (move.action === "inject") {
      return [
        { action: "write", reason, materials: move.targets.map((target) => bundleOf(target, read(move.caBundle))) },
      ];
    }
    const isNewLeaf = move.action === "store-leaf" && move.issued;
    return isNewLeaf ? [{ action: "write", reason, materials: [credentialOf(settings, move.leaf)] }] : [];
  });
  // A certificate that expires during the plan would also have expired without it.
  return { steps, intends: (_, fault): boolean => fault.code === "expired" };
}
