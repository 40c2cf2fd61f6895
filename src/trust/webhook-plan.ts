import type { KeyObject } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import { earliest, formatDuration, later } from "../input/duration.ts";
import { KubetrustError } from "../input/errors.ts";
import { stringAt, valueAt } from "../input/yaml.ts";
import type { Certificate } from "../x509/certificate.ts";
import { generateKey, keyTypeOf } from "../x509/key.ts";
import { canonicalIp, coversHost, type San } from "../x509/names.ts";
import { distinct } from "./bundle.ts";
import type { Finding } from "./findings.ts";
import { type Bundle, type Credential, graphOf, type Link, type TrustGraph } from "./model.ts";
import { afterSteps, brokenLinks, type Plan, requireSafe, type Step } from "./plan.ts";
import { afterMove, type Context, type Move, nextDue, nextMove, type WebhookState } from "./webhook-moves.ts";
import { claims, type Restrictions, type WebhookObjects } from "./webhook-owners.ts";
import {
  authoritiesIn,
  certificatesIn,
  formatServingSecret,
  type KeyPair,
  readCaSecret,
  readServingSecret,
  secretOwner,
  type WebhookCa,
} from "./webhook-secrets.ts";
import { DEFAULT_KEY_TYPE, type WebhookSettings } from "./webhook-settings.ts";
import { describeTarget, type Target } from "./webhook-targets.ts";

export interface WebhookPlan {
  /** All the way to rest. Make those before the first wait, and plan again after it. */
  readonly moves: readonly Move[];
  readonly problems: readonly Finding[];
  /** What is stored once the moves before the first wait are made. */
  readonly ca: WebhookCa | undefined;
  readonly leaf: KeyPair | undefined;
  /** The targets that kubetrust keeps current. */
  readonly targets: readonly Target[];
  /** When to plan again if nothing changes. Undefined when only somebody else's change can help. */
  readonly next: Date | undefined;
}

/** Two whole rotations are about 25. */
const MAX_MOVES = 60;

/** The one decision for a webhook's certificates, at install time and at run time. It breaks no call that works. */
export async function planWebhook(
  settings: WebhookSettings,
  objects: WebhookObjects,
  now: Date,
  restrictions: Restrictions = {},
): Promise<WebhookPlan> {
  const { writable, blocked, problems } = claims(settings, objects, restrictions);
  if (blocked) return { moves: [], problems, ca: undefined, leaf: undefined, targets: [], next: undefined };
  const start = stateOf(settings, objects, writable);

  const parsed = new Map<string, readonly Certificate[]>();
  const read = (caBundle: string): readonly Certificate[] => {
    if (!parsed.has(caBundle)) parsed.set(caBundle, certificatesIn(caBundle));
    return parsed.get(caBundle) ?? [];
  };
  // A target that may not be written adds no name to the certificate, and does not lose the one that it has.
  const served = objects.targets.filter(({ host }) => coversHost(start.leaf.value?.certificate.sans ?? [], host));
  const hosts = new Set([...writable, ...served].map(({ host }) => host));
  const keyLike = (pair: KeyPair | undefined): Promise<KeyObject> =>
    generateKey(settings.keyType ?? (pair && keyTypeOf(pair.key)) ?? DEFAULT_KEY_TYPE);
  const context: Context = {
    settings,
    names: [...settings.names, ...[...hosts].map(sanFor)],
    knownAuthorities: (): Certificate[] =>
      distinct([
        ...writable.flatMap(({ caBundle }) => read(caBundle)),
        ...[objects.caSecret, objects.secret].flatMap(authoritiesIn),
      ]),
    newKey: (owner) => keyLike(start[owner].value ?? start.ca.value),
    hold: false,
  };
  const repairs = await movesToRest(start, { ...context, hold: true }, now);
  const rotation = await movesToRest(repairs.reduce(afterMove, start), context, now);
  let moves = [...repairs, ...rotation];
  // Without a leaf or a CA no link works, so none can break.
  if (moves.length > 0 && (start.leaf.value || start.ca.value)) {
    const graph = graphFor(settings, start.leaf.value, objects.targets, read);
    const steps = (some: readonly Move[]): Plan => asPlan(settings, some, read);
    requireSafe(graph, steps(repairs), now);
    // What the repairs make work counts too, so the rotation is checked from where they end.
    const [broken] = brokenLinks(afterSteps(graph, steps(repairs).steps), steps(rotation), now);
    if (broken) {
      moves = repairs;
      problems.push({
        code: "rotation-held",
        severity: "error",
        subject: broken.link.bundle,
        message: `the CA is not being replaced, because calls through ${broken.link.bundle} would fail: ${broken.fault.message}`,
        fix: "let kubetrust write that caBundle, or remove the target",
      });
    }
  }
  const pause = moves.find((move) => move.action === "wait");
  const state = immediate(moves).reduce(afterMove, start);
  const times = [
    pause && later(now, pause.duration),
    nextDue(state, settings),
    state.leaf.value && later(state.leaf.value.certificate.notAfter, 1),
  ];
  const [first, ...others] = times.filter((time): time is Date => time !== undefined && time > now);
  const next = first && earliest(first, ...others);
  return { moves, problems, ca: state.ca.value, leaf: state.leaf.value, targets: writable, next };
}

/** The moves that can be made now. */
export function immediate(moves: readonly Move[]): readonly Move[] {
  const pause = moves.findIndex(({ action }) => action === "wait");
  return pause < 0 ? moves : moves.slice(0, pause);
}

/** One line for each object that a move writes. It never shows content. */
export function describeMove(move: Move, { namespace, secret, caSecret }: WebhookSettings): string[] {
  if (move.action === "wait") return [`wait ${formatDuration(move.duration)}, ${move.reason}`];
  if (move.action === "inject") return move.targets.map((target) => `${describeTarget(target)}: set caBundle`);
  return [`Secret ${namespace}/${move.action === "store-ca" ? caSecret : secret}: ${move.reason}`];
}

const sanFor = (host: string): San => {
  const ip = canonicalIp(host);
  return ip ? { type: "ip", value: ip } : { type: "dns", value: host.replace(/\.$/, "") };
};

function stateOf(
  settings: WebhookSettings,
  { caSecret, secret }: WebhookObjects,
  targets: readonly Target[],
): WebhookState {
  const leaf = readServingSecret(secret);
  const bundle = stringAt(secret, "data", "ca.crt") ?? "";
  const wanted = leaf.value && formatServingSecret(secret, { ...settings, name: settings.secret }, leaf.value, bundle);
  const isTidy = isDeepStrictEqual(wanted?.data, valueAt(secret, "data")) && secretOwner(secret) === undefined;
  return { ca: readCaSecret(caSecret), leaf, leafBundle: isTidy ? bundle : undefined, targets };
}

async function movesToRest(start: WebhookState, context: Context, from: Date): Promise<Move[]> {
  const moves: Move[] = [];
  let state = start;
  let now = from;
  while (moves.length < MAX_MOVES) {
    const move = await nextMove(state, context, now);
    if (!move) return moves;
    moves.push(move);
    state = afterMove(state, move);
    if (move.action === "wait") now = later(now, move.duration);
  }
  throw new KubetrustError(
    `the plan for Secret ${context.settings.secret} never comes to rest, so nothing was changed`,
  );
}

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

function bundleOf(target: Target, certificates: readonly Certificate[]): Bundle {
  const name = describeTarget(target);
  return { kind: "bundle", name, location: { path: name }, certificates };
}

/** The server may present a replaced leaf for the grace period, and an API server use a replaced bundle briefly. */
function graphFor(
  settings: WebhookSettings,
  leaf: KeyPair | undefined,
  all: readonly Target[],
  read: Read,
): TrustGraph {
  const targets = all.filter(({ unverified }) => !unverified);
  const bundles = targets.map((target) => bundleOf(target, read(target.caBundle)));
  const presenter = `Service ${settings.service}`;
  const verifier = (target: Target): string => `the API server, for ${describeTarget(target)}`;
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

function asPlan(settings: WebhookSettings, moves: readonly Move[], read: Read): Plan {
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
  // A certificate that ends in the middle of the plan would have ended without it.
  return { steps, intends: (_, fault): boolean => fault.code === "expired" };
}
