// needs: kubernetes, packed
// takes: 15s
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { dirname, resolve } from "node:path";
import { test } from "node:test";
import { fullName, leafCommands, REFERENCE, reference } from "../../scripts/reference.ts";
import { formatKubeconfig } from "../../src/core/kubeconfig/write.ts";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { examplesOf } from "../../src/programs/cli/options/common.ts";
import { kubetrust, ok, repository, run, scratch } from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";

test("the command reference is current, and every command has an example whose flags exist", async () => {
  assert.equal(fs.readFileSync(REFERENCE, "utf8"), await reference(), "run: npm run reference");
  for (const command of await leafCommands()) {
    const name = fullName(command);
    const own = examplesOf(command).filter((line) => line.includes(name));
    assert.ok(own.length > 0, name);
    const known = command.options.map(({ long }) => long);
    for (const [flag] of own.flatMap((line) => [
      ...line
        .split(name)[1]
        .split("|")[0]
        .matchAll(/(?<= )--[\w-]+/g),
    ]))
      assert.ok(known.includes(flag), `${name} ${flag}`);
  }
});

test("every link in the manual leads somewhere", () => {
  const pages = [
    "README.md",
    ...fs.readdirSync(`${repository}/docs`, { recursive: true }).map((name) => `docs/${name}`),
  ];
  for (const page of pages.filter((name) => name.endsWith(".md")).map((name) => resolve(repository, name))) {
    for (const [, file, anchor] of fs.readFileSync(page, "utf8").matchAll(/\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)/g)) {
      const target = file ? resolve(dirname(page), file) : page;
      assert.ok(fs.existsSync(target), `${page}: ${file}`);
      if (!anchor) continue;
      const headings = fs.readFileSync(target, "utf8").match(/^#+ .*/gm);
      assert.ok(
        headings.some(
          (line) =>
            line
              .replace(/^#+ |[^\w -]/g, "")
              .replaceAll(" ", "-")
              .toLowerCase() === anchor,
        ),
        `${page}: ${file}#${anchor}`,
      );
    }
  }
});

test("the manual's index lists every page", () => {
  const index = fs.readFileSync(`${repository}/docs/README.md`, "utf8");
  const pages = fs.readdirSync(`${repository}/docs`, { recursive: true }).filter((name) => name.endsWith(".md"));
  assert.deepEqual(
    pages.filter((page) => !index.includes(`](${page})`)),
    ["README.md"],
  );
});

test("it is a kubectl plugin, and kubectl and bash complete it", async () => {
  assert.match(await ok(run(["kubectl", "trust", "renew", "--help"])), /^Usage: kubectl trust renew.*Examples:/s);
  assert.match(await ok(run(["kubectl", "__complete", "trust", "rotate-ca", "--until", "s"])), /^switch\n:4\n/);
  const script =
    'source <(kubetrust completion bash); COMP_LINE=$1 COMP_POINT=$(printf %s "$1" | wc -c); _kubetrust; echo $(printf "%s " "$' +
    '{COMPREPLY[@]}")';
  const offered = async (line) => (await ok(run(["bash", "-c", script, "bash", line]))).trim();
  assert.equal(await offered("kubetrust ro"), "rollback rotate-ca");
  assert.equal(await offered("kubetrust renew --validity 15m etcd-p"), "etcd-peer");
  assert.equal(await offered("kubetrust webhook "), "install ensure");
  assert.equal(await offered("kubetrust renew --keep"), "--keep-key");
  assert.equal(await offered("kubetrust status --root "), "");
});

test("a mistyped command or flag gets a suggestion and status 2", async () => {
  for (const [args, wanted] of [
    [["renwe"], "renew"],
    [["renew", "--valdity", "1h"], "--validity"],
  ]) {
    const { status, stderr } = await kubetrust(args);
    assert.deepEqual([status, stderr.includes(`Did you mean ${wanted}?`)], [2, true]);
  }
});

test("status lists any folder by what ends first, names the damaged, and keeps a hostile subject text", async () => {
  const folder = scratch();
  const ca = makeAuthority("ca");
  const soon = makeCredential("soon", ca, {
    commonName: "\x1b[2J\u202eevil\n",
    notAfter: new Date(Date.now() + 7_300_000),
  });
  const user = makeCredential("user", ca);
  const key = formatPrivateKey(user.key);
  fs.mkdirSync(`${folder}/deep/er`, { recursive: true });
  fs.symlinkSync(folder, `${folder}/deep/loop`);
  const files = {
    "deep/er/chain\x1b.pem": `\ufeff${soon.certificate.pem}${ca.certificate.pem}`.replaceAll("\n", "\r\n"),
    config: formatKubeconfig({
      clusterName: "lab",
      server: "https://a",
      authorities: ca.certificate.pem,
      userName: "me",
      credential: { certificate: user.certificate.pem, key },
    }),
    "user.key": key,
    "notes.txt": "nothing here",
    "binary.crt": ca.certificate.der.subarray(0, 99),
  };
  for (const [name, content] of Object.entries(files)) fs.writeFileSync(`${folder}/${name}`, content);
  await ok(run(["mkfifo", `${folder}/pipe.crt`]));

  const { status, stdout } = await kubetrust(["status", folder, "-o", "json"]);
  const { certificates, errors } = JSON.parse(stdout);
  assert.deepEqual(
    certificates.map(({ entry, isCA }) => [entry, isCA]),
    [
      [null, false],
      ["user me", false],
      ["cluster lab", true],
      [null, true],
    ],
  );
  assert.deepEqual([status, errors.map(({ message }) => /binary\.crt .* cut short/.test(message))], [1, [true]]);
  const table = (await kubetrust(["status", folder])).stdout;
  assert.equal(table.split("\n").length, 6);
  assert.doesNotMatch(table.replaceAll("\n", ""), /[\p{Cc}\u202e]/u);
  assert.equal((await kubetrust(["status", `${folder}/absent`])).status, 2);
  assert.match(await ok(kubetrust(["status", "-"], { stdin: user.certificate.pem })), /CN=user/);

  const onTerminal = (env) =>
    ok(run(["script", "-qec", `kubetrust status ${folder}/config`, "/dev/null"], { env: { TERM: "xterm", ...env } }));
  assert.ok((await onTerminal({ NO_COLOR: "" })).includes("\x1b[32m"));
  assert.ok(!(await onTerminal({ NO_COLOR: "1" })).includes("\x1b"));
});
