import { mkdirSync, writeFileSync } from "node:fs";
import { cli, scratch } from "../test/harness/lab.ts";
import { makeAuthority, makeCredential, newKey } from "../test/harness/pki.ts";
import { medians, report } from "./measure.ts";

const [folder, ca, key] = [scratch(), makeAuthority(), newKey()];
for (let index = 0; index < 10_000; index++) {
  const [part, name] = [`${folder}/${Math.floor(index / 1000)}`, `host-${index}.example.com`];
  mkdirSync(part, { recursive: true });
  writeFileSync(`${part}/${name}.crt`, makeCredential(name, ca, { key, sans: [name] }).certificate.pem);
}

const PARSE = `
  const fs = require("node:fs"), { X509Certificate } = require("node:crypto"), folder = process.argv[1];
  for (const name of fs.readdirSync(folder, { recursive: true })) {
    if (name.endsWith(".crt")) new X509Certificate(fs.readFileSync(folder + "/" + name));
  }`;
const status = (...args: string[]) => [process.execPath, cli, "status", ...args];
const time = await medians(
  {
    table: status(folder),
    json: status(folder, "-o", "json"),
    tenth: status(`${folder}/0`),
    parse: [process.execPath, "-e", PARSE, folder],
  },
  { runs: 3 },
);
const baseline = { name: "node:crypto parsing them", value: time.parse };
report({ what: "status PATH, 10,000 certificates", ours: time.table, baseline, maxRatio: 2 });
report({ what: "status PATH -o json, 10,000 certificates", ours: time.json, baseline, maxRatio: 2 });
report({
  what: "status PATH, growth",
  ours: time.table,
  baseline: { name: "1,000 certificates", value: time.tenth },
  maxRatio: 10,
});
