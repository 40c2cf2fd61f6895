// takes: 6s
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { ExtendedKeyUsage, id_ce_extKeyUsage, id_kp_clientAuth } from "@peculiar/asn1-x509";
import fc from "fast-check";
import { makeAuthority, makeCredential } from "../../../../test/harness/pki.ts";
import { apiService, base64, INJECT } from "../../../../test/harness/webhook-objects.ts";
import { actions, codes, installed, service, target, visible, World } from "../../../../test/harness/webhook-world.ts";
import { DAY, HOUR, later, MINUTE, SECOND, YEAR } from "../../../core/base/duration.ts";
import { encodeExtension } from "../../../core/x509/identity.ts";
import { describeKey, formatPrivateKey } from "../../../core/x509/key.ts";
import { describeWebhookStep } from "./plan.ts";
import { formatCaSecret, formatServingSecret } from "./secrets.ts";
import { OPT_IN, targetsIn } from "./targets.ts";

test("from nothing, the CA is stored before it is published, and a second pass does nothing", async () => {
  const world = new World();
  assert.deepEqual(actions(await world.pass()), ["store-ca", "inject", "issue"]);
  assert.deepEqual(world.faults(), []);
  assert.deepEqual([world.caSecret.type, world.secret.type], ["Opaque", "kubernetes.io/tls"]);
  const second = await world.pass();
  assert.deepEqual(second.moves, []);
  assert.equal(Math.round((second.next - world.now) / DAY), 243);
});

describe("the leaf is reissued under the same CA", () => {
  const cases = {
    "when its Secret is missing": (world) => (world.secret = undefined),
    "when tls.crt is not PEM": (world) => (world.secret.data["tls.crt"] = base64("junk")),
    "when tls.key is another's": (world) => (world.secret.data["tls.key"] = world.caSecret.data["ca.key"]),
    "when it is due": (world) => (world.now = later(world.now, 250 * DAY)),
    "when it has expired": (world) => (world.now = later(world.now, 2 * YEAR)),
    "when a SAN is added": (world) => world.ask({ sans: ["10.0.0.1"] }),
    "when a shorter validity is asked for": (world) => world.ask({ validity: DAY }),
    "when another key type is asked for": (world) => world.ask({ keyType: "ECDSA-P384" }),
    "when a URL opts in": (world) =>
      world.targets.push(target("c", { url: "https://[fd00::1]:8443/x" }, { [OPT_IN]: "ns/hook" })),
    "when nobody trusts its issuer": (world) => {
      const stray = makeCredential("stray", makeAuthority(), { sans: ["hook.ns.svc"] });
      world.secret = formatServingSecret(undefined, { namespace: "ns", name: "tls" }, stray, "");
    },
  };
  for (const [name, change] of Object.entries(cases)) {
    test(name, async () => {
      const world = await installed();
      const { ca, leaf } = world;
      change(world);
      assert.ok(!actions(await world.pass()).includes("wait"));
      assert.deepEqual([world.ca, world.leaf.equals(leaf), world.faults()], [ca, false, []]);
      assert.deepEqual((await world.pass()).moves, []);
    });
  }
});

test("two Services that share the Secrets do not take the leaf from each other", async () => {
  const world = await installed();
  world.ask({ service: "renamed" });
  await world.pass();
  world.ask({});
  assert.deepEqual((await world.pass()).moves, []);
});

test("a key type that was asked for once is kept by a replica that asks for none", async () => {
  const world = await installed({ keyType: "ECDSA-P384" });
  world.ask({});
  world.now = later(world.now, 250 * DAY);
  await world.pass();
  assert.equal(describeKey(world.leaf.publicKey), "ECDSA-P384");
});

describe("the CA is replaced by publish, switch and drop", () => {
  const cases = {
    "when it is due": async (world) => {
      world.now = later(world.now, 6.5 * YEAR);
      await world.pass();
      world.now = later(world.now, 0.3 * YEAR);
    },
    "when its Secret is missing": (world) => (world.caSecret = undefined),
    "when its key is damaged": (world) => (world.caSecret.data["ca.key"] = base64("junk")),
    "when a shorter CA validity is asked for": (world) => world.ask({ caValidity: 2 * YEAR }),
  };
  for (const [name, change] of Object.entries(cases)) {
    test(name, async () => {
      const world = await installed();
      const { ca } = world;
      await change(world);
      const plan = await world.pass();
      assert.deepEqual(visible(plan), ["inject", "wait", "issue", "wait", "inject"]);
      assert.deepEqual(
        plan.moves.flatMap(({ duration }) => duration ?? []),
        [10 * SECOND, 5 * MINUTE],
      );
      await world.settle();
      assert.notEqual(world.ca, ca);
      assert.deepEqual([world.targets[0].caBundle, world.faults()], [world.ca, []]);
    });
  }
});

test("with both Secrets gone, the certificate that a pod still holds is trusted for the grace period", async () => {
  const world = await installed();
  const { leaf } = world;
  world.secret = world.caSecret = undefined;
  await world.pass();
  assert.deepEqual([world.faults(), world.faults(leaf)], [[], []]);
  await world.settle();
  assert.equal(world.faults(leaf).length, 2);
});

test("an expired CA is replaced at once", async () => {
  const world = await installed();
  world.now = later(world.now, 11 * YEAR);
  assert.deepEqual(actions(await world.pass()), ["store-ca", "inject", "issue"]);
  assert.deepEqual(world.faults(), []);
});

test("a target that loses the new CA makes the wait start again", async () => {
  const world = await installed();
  const [before] = world.targets;
  world.caSecret = undefined;
  world.now = (await world.pass()).next;
  world.targets[0] = before;
  assert.deepEqual(visible(await world.pass()).slice(0, 3), ["inject", "wait", "issue"]);
});

test("a target that may not be written holds the rotation back, but not renewals", async () => {
  const world = await installed();
  const { ca, leaf } = world;
  world.options.refuseTarget = ({ name }) => (name === "b" ? { code: "no", message: "no", fix: "" } : undefined);
  world.ask({ caValidity: 2 * YEAR });
  world.now = later(world.now, 250 * DAY);
  assert.deepEqual(codes(await world.pass()), ["no", "rotation-held"]);
  assert.deepEqual([world.ca, world.leaf.equals(leaf), world.faults()], [ca, false, []]);
  world.now = later(world.now, 2 * YEAR);
  await world.settle();
  assert.deepEqual([world.ca, world.faults()], [ca, []]);
});

test("a stored CA that cannot vouch for a server is reported, not used", async () => {
  const world = new World();
  const extensions = [encodeExtension(id_ce_extKeyUsage, new ExtendedKeyUsage([id_kp_clientAuth]))];
  const ca = { ...makeAuthority("own", { extensions }), retiring: [] };
  world.caSecret = formatCaSecret(undefined, { namespace: "ns", name: "ca" }, ca);
  await assert.rejects(world.pass(), /cannot issue a valid certificate for this webhook/);
});

test("a clock that is far behind replaces nothing", async () => {
  const world = await installed();
  world.now = later(world.now, -HOUR);
  await assert.rejects(world.pass(), /cannot sign yet/);
});

test("state from a later version is refused, and damaged state only restarts the wait", async () => {
  const world = await installed();
  world.caSecret = undefined;
  await world.pass();
  world.caSecret.data["state.json"] = base64("{");
  assert.deepEqual(actions(await world.pass()).slice(0, 2), ["store-ca", "wait"]);
  world.caSecret.data["state.json"] = base64('{"version":2}');
  await assert.rejects(world.pass(), /version 2, from a later kubetrust/);
});

test("other injectors' targets are reported and left alone; a take-over spares cert-manager's", async () => {
  const world = new World();
  world.targets = [
    target("a", { service }, { [INJECT]: "true" }),
    target("b", { service }, { "cert-manager.io/inject-ca-from": "ns/x" }),
    target("c", { service }, { [INJECT]: "false" }),
    ...targetsIn(apiService("x.example.com", { service, insecureSkipTLSVerify: true })),
  ];
  const plan = await world.pass();
  assert.deepEqual(
    [codes(plan), plan.targets.map(({ name }) => name)],
    [["other-injector", "other-injector", "unverified-target"], ["c"]],
  );
  world.ask({ takeOver: true });
  assert.deepEqual(
    (await world.pass()).targets.map(({ name }) => name),
    ["a", "c"],
  );
});

test("an immutable Secret stops every write", async () => {
  const world = await installed();
  world.secret.immutable = true;
  world.caSecret = undefined;
  const plan = await world.pass();
  assert.deepEqual([codes(plan), plan.moves], [["immutable-secret"], []]);
});

test("a plan's text holds no key", async () => {
  const world = new World();
  const { moves, leaf, ca } = await world.pass();
  const text = moves.flatMap((move) => describeWebhookStep(move, world.settings)).join("\n");
  assert.match(text, /make a new CA/);
  for (const { key } of [leaf, ca]) assert.ok(!text.includes(formatPrivateKey(key).split("\n")[1]));
});

test("lifetimes that leave no room for the grace period are refused", () => {
  assert.throws(() => new World({ validity: 14 * MINUTE }), /too short for a grace period of 5m/);
  assert.throws(() => new World({ caValidity: 29 * MINUTE }), /CA validity/);
  assert.throws(() => new World({ secret: "webhook-serving-ca" }), /cannot share/);
  assert.throws(() => new World({ service: "hook.ns.svc" }), /cannot be the name of a Service/);
});

test("whenever replicas die and Secrets vanish, a pod that is 90 s behind is always accepted", async () => {
  const event = fc.record({
    pause: fc.integer({ min: 1, max: 100 }),
    diesAfter: fc.integer({ min: 0, max: 4 }),
    loses: fc.constantFrom(...Array(12).fill([]), ["secret"], ["caSecret"], ["secret", "caSecret"]),
  });
  const property = fc.asyncProperty(fc.array(event, { minLength: 40, maxLength: 40 }), async (events) => {
    const world = await installed({ validity: 15 * MINUTE, caValidity: 30 * MINUTE, grace: 2 * MINUTE });
    const check = () => {
      const oldest = world.history.findLastIndex(({ at }) => at <= later(world.now, -90 * SECOND));
      for (const { leaf } of world.history.slice(Math.max(oldest, 0)))
        assert.deepEqual(world.faults(leaf.certificate), []);
    };
    for (const { pause, diesAfter, loses } of events) {
      world.now = later(world.now, pause * SECOND);
      for (const secret of loses) world[secret] = undefined;
      await world.pass(diesAfter);
      check();
      await world.pass();
      check();
    }
  });
  await fc.assert(property, { seed: 5, numRuns: 4, endOnFailure: true });
});
