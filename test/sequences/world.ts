// One node under a random sequence of events, and the rules that must hold after each of them.
import assert from "node:assert/strict";
import { mkdirSync } from "node:fs";
import type { LabNode } from "../harness/lab.ts";
import { agentOnce, clock, kubetrust, type Result, type RunOptions } from "./terminal.ts";
import { type Disk, isSignedBy, readDisk, STATE, TARGETS, type View, viewOf, writeDisk } from "./view.ts";

const FOLDERS = ["/etc/kubernetes", "/var/lib"];
const PHASES = ["prepare", "trust", "switch", "retire"];

/** Where a sequence can begin. */
export interface Checkpoint {
  disk: Disk;
  /** Earlier contents of the state folder, as a backup of it would hold them. */
  savedStates: Disk[];
  retired: string[];
}

export class World {
  readonly node: LabNode;
  /** What happened, for the message of a failure. */
  readonly story: string[] = [];
  readonly statuses: Result["status"][] = [];
  readonly savedStates: Disk[];
  view: View;
  last: Result | undefined;
  /** The CAs and keys that were trusted once, and then nowhere. */
  readonly #retired: Set<string>;
  /** The state folder was taken away or replaced in the middle of a write, which nothing can then finish. */
  #isTorn = false;

  constructor(node: LabNode, { disk, savedStates, retired }: Checkpoint) {
    this.node = node;
    for (const folder of FOLDERS) writeDisk(node.root, folder, disk);
    this.view = viewOf(disk);
    this.savedStates = [...savedStates];
    this.#retired = new Set(retired);
    clock.shift = 0;
  }

  static read(node: LabNode): Disk {
    return FOLDERS.reduce((disk, folder) => readDisk(node.root, folder, disk), new Map());
  }

  get isWhole(): boolean {
    return !this.view.isMidWrite && !this.#isTorn;
  }

  /** Stands in for ten renewals, so that the next change prunes every backup there is now. */
  async fillBackups(): Promise<void> {
    if (this.view.isMidWrite) return;
    const serials = [...this.view.disk.keys()].map((path) => Number(/backups\/(\d+)-/.exec(path)?.[1] ?? 0));
    for (let serial = Math.max(...serials) + 1, left = 10; left > 0; serial++, left--)
      mkdirSync(this.node.path(`${STATE}/backups/${serial}-20260101T000000Z`), { recursive: true });
    this.story.push("ten more backups are made");
    await this.run(["renew", "apiserver"]);
  }

  checkpoint(): Checkpoint {
    return { disk: this.view.disk, savedStates: this.savedStates, retired: [...this.#retired] };
  }

  /** Runs a command, and checks the rules. With `agent` as the command, one round of the agent. */
  async run(args: string[], options: RunOptions = {}): Promise<Result> {
    const result = await this.#start(args, options);
    const before = this.observe();
    this.#checkClaim(args, result, before);
    return result;
  }

  /** Two commands in two terminals. What one declares, the other may have changed by the time both have ended. */
  async runTogether(first: string[], second: string[]): Promise<void> {
    const both = [first, second].map(async (args) => {
      const result = await this.#start(args, {});
      return { args, result };
    });
    const results = await Promise.all(both);
    this.observe();
    for (const { result } of results.filter((each) => each.result.json?.finished)) this.#checkEnd(result.json, false);
  }

  async #start(args: string[], options: RunOptions): Promise<Result> {
    const { root } = this.node;
    const result = await (args[0] === "agent" ? agentOnce(root, options) : kubetrust(root, args, options));
    const kill = options.killAt ? ` (killed at change ${options.killAt})` : "";
    const error =
      result.status === "failed" ? ` ${/(error: |"level":"error").*/s.exec(result.stderr)?.[0].trim()}` : "";
    this.story.push(`${args.join(" ")}${kill}: ${result.status}${error}`);
    this.statuses.push(result.status);
    this.last = result;
    return result;
  }

  /** Replaces the state folder. Keys that go with it are lost by the operator, and not by kubetrust. */
  replaceState(state: Disk, what: string): void {
    this.story.push(what);
    this.#isTorn ||= this.view.isMidWrite;
    writeDisk(this.node.root, STATE, state);
    this.view = viewOf(World.read(this.node));
  }

  /** Reads the disk again, and checks the rules that hold whatever has run. Returns the view from before. */
  observe(): View {
    const [before, view] = [this.view, viewOf(World.read(this.node))];
    this.view = view;
    this.savedStates.push(new Map([...view.disk].filter(([path]) => path.startsWith(`${STATE}/`))));
    for (const target of TARGETS) {
      const trusted = view.trusted(target);
      for (const id of trusted) {
        assert.ok(!this.#retired.has(id), `a retired ${target} is trusted again`);
        assert.ok(view.keys.has(id) || !before.keys.has(id), `the key of a trusted ${target} is lost`);
      }
      for (const id of before.trusted(target)) if (!trusted.includes(id)) this.#retired.add(id);
      assert.ok(view.stores[target][0].includes(view.signer(target)), `${target} signs with a key that is not trusted`);
    }
    if (this.isWhole) this.#checkLinks();
    return before;
  }

  /** Whatever the dates, every client accepts its server, and every server its clients. */
  #checkLinks(): void {
    const { leaves, cas, kubeconfigCas, signingCas } = this.view;
    for (const { name, target, certificate, key } of leaves) {
      assert.equal(key, certificate.id, `${name} does not match its key`);
      assert.ok(
        cas[target].some((ca) => isSignedBy(certificate, ca)),
        `no CA in ${target} has signed ${name}`,
      );
    }
    const served = leaves.find(({ name }) => name === "apiserver")!.certificate;
    for (const { path, cas: trusted } of kubeconfigCas)
      assert.ok(
        trusted.some((ca) => isSignedBy(served, ca)),
        `${path} does not accept the API server`,
      );
    assert.deepEqual(signingCas, [this.view.signer("ca")], "the controller-manager could not start");
  }

  /** What a command that exits with 0 has declared. */
  #checkClaim(args: string[], { status, json }: Result, before: View): void {
    if (status !== "ok") return;
    if (args[0] === "rotate-ca" && !args.includes("--extend")) this.#checkRotation(args, json);
    if (args[0] === "renew" || args[0] === "agent") this.#checkRenewed(args, before);
    for (const path of args[0] === "rollback" ? json.restored : []) {
      const backups = [...before.disk].filter(
        ([name]) => name.startsWith(`${STATE}/`) && /^\d+-/.test(name.split("/").at(-1)!),
      );
      const { text } = this.view.disk.get(path)!;
      assert.ok(before.isMidWrite || backups.some(([, each]) => each.text === text), `${path} is not from a backup`);
    }
  }

  #checkRenewed(args: string[], before: View): void {
    const now = Date.now();
    for (const [index, { name, certificate, key }] of this.view.leaves.entries()) {
      const isAsked = args.length === 1 || args.includes("--if-due") || args.includes(name);
      // A kubelet renews its own.
      if (!isAsked || name === "kubelet") continue;
      const { validFrom, validTo } = certificate.x509;
      assert.ok(Date.parse(validFrom) <= now && now <= Date.parse(validTo), `${name} is not valid now`);
      assert.equal(key, certificate.id, `${name} does not match its key`);
      if (args[0] === "renew" && !args.includes("--if-due"))
        assert.notEqual(certificate.x509.serialNumber, before.leaves[index].certificate.x509.serialNumber, name);
    }
  }

  #checkRotation(args: string[], json): void {
    const { view } = this;
    if (json.rotation === null) {
      assert.ok(args.includes("--resume"));
      for (const target of TARGETS) assert.equal(view.trusted(target).length, 1, `${target} is left half rotated`);
      return;
    }
    const asked = args.includes("all") ? TARGETS : args.filter((word) => TARGETS.includes(word));
    const until = args.includes("--until") ? args[args.indexOf("--until") + 1] : undefined;
    if (asked.length > 0) assert.deepEqual(json.targets, asked);
    if (args.includes("--compromised")) assert.ok(json.compromised);
    if (args.includes("--abort")) assert.equal(json.phase, "withdraw");
    if (asked.length > 0 || until)
      assert.ok(PHASES.indexOf(json.phase) >= PHASES.indexOf(until ?? "retire"), json.phase);
    if (args.includes("--retire")) {
      const named = args[args.indexOf("--retire") + 1];
      assert.ok(!TARGETS.flatMap(view.trusted).some((id) => id.startsWith(named)), "the named CA is still trusted");
    }
    assert.ok(json.finished || until, "it stopped short of its goal");
    if (json.finished) this.#checkEnd(json, true);
    else this.#checkPause(json);
  }

  #hasCa(name: string, { fingerprint }): string | undefined {
    const isIt = ({ x509 }) => x509.fingerprint256.replaceAll(":", "").toLowerCase() === fingerprint;
    return this.view.cas[name].find(isIt)?.id;
  }

  #checkPause({ phase, targets, authorities }): void {
    for (const target of phase === "prepare" ? [] : targets)
      for (const store of this.view.stores[target]) assert.equal(store.length, 2, `${target} at ${phase}`);
    for (const { name, [phase === "switch" ? "new" : "old"]: signer } of authorities)
      assert.equal(this.#hasCa(name, signer), this.view.signer(name), `the signer of ${name} at ${phase}`);
  }

  #checkEnd({ phase, targets, authorities, compromised }, isLast: boolean): void {
    const { view } = this;
    const [gone, kept] = phase === "retire" ? ["old", "new"] : ["new", "old"];
    for (const each of authorities)
      assert.equal(this.#hasCa(each.name, each[gone]), undefined, `the ${gone} ${each.name}`);
    if (!isLast) return;
    for (const each of authorities) assert.equal(this.#hasCa(each.name, each[kept]), view.signer(each.name));
    for (const target of targets) {
      assert.deepEqual(view.trusted(target), [view.signer(target)], `${target} trusts more than its signer`);
      const leaves = view.leaves.filter((leaf) => leaf.target === target);
      for (const { name, certificate } of leaves) assert.ok(isSignedBy(certificate, view.cas[target][0]), name);
    }
    assert.ok(!view.disk.has(`${STATE}/rotation.json`));
    if (!compromised || phase !== "retire") return;
    const lastRetired = [...this.#retired].slice(-targets.length);
    assert.deepEqual(
      lastRetired.filter((id) => view.keys.has(id)),
      [],
      "a leaked key is still on the disk",
    );
  }
}
