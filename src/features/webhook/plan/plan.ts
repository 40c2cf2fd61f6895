import type { KeyObject } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import { earliest, formatDuration, formatTime, later } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { stringAt, valueAt } from "../../../core/base/yaml.ts";
import { BACKDATING } from "../../../core/issuance/lifetime.ts";
import { distinct, missingFrom } from "../../../core/trust/bundle.ts";
import type { Finding } from "../../../core/trust/findings.ts";
import { afterSteps, brokenLinks, type Plan, requireSafe } from "../../../core/trust/plan.ts";
import { requireSecretKeysKept } from "../../../core/trust/secret-keys.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { generateKey, keyId, keyTypeOf } from "../../../core/x509/key.ts";
import { canonicalIp, coversHost, type San } from "../../../core/x509/names.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import { replaceableKeys, warnFrom } from "./custody.ts";
import { asPlan, graphFor } from "./graph.ts";
import { nextDue } from "./issuing.ts";
import { afterMove, type Move, type MoveContext, type WebhookObjects, type WebhookState } from "./model.ts";
import { nextMove } from "./moves.ts";
import { claims, type Restrictions } from "./owners.ts";
import { keptCaWarning, type Presented } from "./retiring.ts";
import {
  authoritiesIn,
  certificatesIn,
  foreignCaSecretOf,
  formatCaSecret,
  formatServingSecret,
  type KeyPair,
  readCaSecret,
  readServingSecret,
  type SecretObject,
  secretOwner,
  trustAnchor,
  type WebhookCa,
} from "./secrets.ts";
import { DEFAULT_KEY_TYPE, type WebhookSettings } from "./settings.ts";
import { describeTarget, type WebhookTarget } from "./targets.ts";

export interface WebhookPlan {
  /** All the way to rest. Make those before the first wait, and plan again after it. */
  readonly moves: readonly Move[];
  readonly problems: readonly Finding[];
  /** What is stored once the moves before the first wait are made. */
  readonly ca: WebhookCa | undefined;
  readonly leaf: KeyPair | undefined;
  /** The targets that kubetrust keeps current. */
  readonly targets: readonly WebhookTarget[];
  /** When to plan again if nothing changes. Undefined when only somebody else's change can help. */
  readonly next: Date | undefined;
  /** The ids of the private keys that the moves are meant to replace. */
  readonly discards: readonly string[];
  /** A Secret is somebody else's, so its content was not used. */
  readonly blocked: boolean;
}

export interface PlanOptions extends Restrictions {
  /** Nothing is signed, so the moves can only be shown. */
  readonly dryRun?: boolean | undefined;
}

/** Two whole rotations are about 25. */
const MAX_MOVES = 60;

/** The one decision for a webhook's certificates, at install time and at run time. It breaks no call that works. */
export async function planWebhook(
  settings: WebhookSettings,
  objects: WebhookObjects,
  now: Date,
  options: PlanOptions = {},
): Promise<WebhookPlan> {
  const stored = { ca: readCaSecret(objects.caSecret, objects.secret), leaf: readServingSecret(objects.secret) };
  const { writable, blocked, problems } = claims(settings, objects, stored, options, now);
  const nothing = {
    moves: [],
    problems,
    ca: undefined,
    leaf: undefined,
    targets: [],
    next: undefined,
    discards: [],
    blocked,
  };
  if (blocked) return nothing;

  const parsed = new Map<string, readonly Certificate[]>();
  const read = (caBundle: string): readonly Certificate[] => {
    if (!parsed.has(caBundle)) parsed.set(caBundle, certificatesIn(caBundle));
    return parsed.get(caBundle) ?? [];
  };
  const knownAuthorities = (): Certificate[] =>
    distinct([
      ...writable.flatMap(({ caBundle }) => read(caBundle)),
      ...(stored.ca.value?.isForeign ? [] : authoritiesIn(objects.caSecret)),
      ...authoritiesIn(objects.secret),
    ]);
  const start = stateOf(settings, objects.secret, stored, writable, knownAuthorities);
  // A target that is not written adds no name to the certificate, and does not lose the one that it has.
  const served = [...objects.targets, ...(objects.otherTargets ?? [])].filter(({ host }) =>
    coversHost(start.leaf.value?.certificate.sans ?? [], host),
  );
  const hosts = new Set([...writable, ...served].map(({ host }) => host));
  const keyLike = (pair: KeyPair | undefined): Promise<KeyObject> =>
    generateKey(settings.keyType ?? (pair && keyTypeOf(pair.key)) ?? DEFAULT_KEY_TYPE);
  const context: MoveContext = {
    settings,
    names: [...settings.names, ...[...hosts].map(sanFor)],
    knownAuthorities,
    // Of what is presented now, only a certificate of the present CA is expected to be there after a wait.
    presented: (time): readonly Presented[] =>
      (objects.presented ?? []).filter(
        ({ certificate }) => time <= now || (start.ca.value && certificate.isSignedBy(start.ca.value.certificate)),
      ),
    serverTime: objects.serverTime,
    newKey: (owner) => keyLike(start[owner].value ?? start.ca.value),
    complete: async (draft) => (options.dryRun ? draft.preview() : await draft.sign()),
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
  // When every target is refused, a first certificate would serve nobody, and would only displace what is there.
  const isRefused = writable.length === 0 && problems.some(({ severity }) => severity === "error");
  const hasStarted =
    start.ca.value &&
    (!start.ca.value.isForeign || start.leaf.value?.certificate.isSignedBy(start.ca.value.certificate));
  if (isRefused && !hasStarted) return nothing;

  requireSoundClock(immediate(moves), objects.serverTime, now);
  const discards = keysToDiscard(settings, objects, start, immediate(moves));
  const kept = moves.reduce(afterMove, start).ca.value;
  if (kept?.progress?.phase === "held") problems.push(...kept.retiring.map((each) => keptCaWarning(each, settings)));

  const pause = moves.find((move) => move.action === "wait");
  const state = immediate(moves).reduce(afterMove, start);
  const [ca, leaf] = [state.ca.value, state.leaf.value];
  const times = [
    pause && later(now, pause.duration),
    nextDue(state, settings),
    leaf && later(leaf.certificate.notAfter, 1),
    ca?.isForeign ? warnFrom(ca) : undefined,
    // No watch tells when the server changes its certificate.
    ca?.progress?.phase === "held" ? later(now, settings.grace) : undefined,
  ];
  const [first, ...others] = times.filter((time): time is Date => time !== undefined && time > now);
  const next = first && earliest(first, ...others);
  return { moves, problems, ca, leaf, targets: writable, next, discards, blocked };
}

/** Refuses to issue, or to count a wait, by a clock that the API server's contradicts. */
function requireSoundClock(moves: readonly Move[], serverTime: Date | undefined, now: Date): void {
  if (!serverTime) return;
  const isAhead = now > later(serverTime, BACKDATING);
  const isHarmful = (move: Move): boolean =>
    isAhead
      ? move.action !== "inject"
      : move.action === "store-leaf" && move.issued && timeFault(move.leaf.certificate, serverTime) !== undefined;
  if (!moves.some(isHarmful)) return;
  throw new KubetrustError(
    `this machine's clock is ${isAhead ? "ahead of" : "behind"} the API server's, which would refuse a certificate issued now, so nothing was changed`,
    {
      fix: `set the clock that is wrong: this one says ${formatTime(now)}, and the API server's ${formatTime(serverTime)}`,
    },
  );
}

export type StoreMove = Extract<Move, { action: "store-ca" | "store-leaf" }>;

export const isStore = (move: Move): move is StoreMove => move.action === "store-ca" || move.action === "store-leaf";

/** Which of the two Secrets a move writes, as a field of the settings and of the objects. */
export const slotOf = ({ action }: StoreMove): "caSecret" | "secret" => (action === "store-ca" ? "caSecret" : "secret");

/** What a move makes of the Secret that it writes. */
export function secretAfter(move: StoreMove, stored: unknown, settings: WebhookSettings): SecretObject {
  const place = { namespace: settings.namespace, name: settings[slotOf(move)] };
  return move.action === "store-ca"
    ? formatCaSecret(stored, place, move.ca)
    : formatServingSecret(stored, place, move.leaf, move.caBundle, { ...settings, ca: move.ca });
}

/** Puts each write to the API writer's guard now, so that a refusal comes before the first of them. */
function keysToDiscard(
  settings: WebhookSettings,
  objects: WebhookObjects,
  start: WebhookState,
  moves: readonly Move[],
): string[] {
  const stores = moves.filter(isStore);
  if (stores.length === 0) return [];
  const replaceable = replaceableKeys(objects, start.ca.value);
  for (const move of stores) {
    const stored = objects[slotOf(move)];
    if (stored !== undefined) requireSecretKeysKept(stored, secretAfter(move, stored, settings), replaceable);
  }
  return [...replaceable, ...stores.map((move) => keyId((move.action === "store-ca" ? move.ca : move.leaf).key))];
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
  secret: unknown,
  { ca, leaf }: Pick<WebhookState, "ca" | "leaf">,
  targets: readonly WebhookTarget[],
  knownAuthorities: MoveContext["knownAuthorities"],
): WebhookState {
  if (ca.value?.isForeign && (!leaf.value || foreignCaSecretOf(secret) === undefined)) {
    // The state was lost with the certificate, or there never was one. A server may rely on anything that is trusted.
    const retiring = missingFrom([trustAnchor(ca.value)], knownAuthorities());
    return { ca: { value: { ...ca.value, retiring, progress: undefined } }, leaf, leafBundle: undefined, targets };
  }
  const bundle = stringAt(secret, "data", "ca.crt") ?? "";
  const place = { ...settings, name: settings.secret };
  const wanted = leaf.value && formatServingSecret(secret, place, leaf.value, bundle, { ...settings, ca: ca.value });
  const isTidy = isDeepStrictEqual(wanted?.data, valueAt(secret, "data")) && secretOwner(secret) === undefined;
  return { ca, leaf, leafBundle: isTidy ? bundle : undefined, targets };
}

async function movesToRest(start: WebhookState, context: MoveContext, from: Date): Promise<Move[]> {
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
