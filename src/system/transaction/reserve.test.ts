import assert from "node:assert/strict";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { NodeFiles } from "../host/files.ts";
import { makePrivateFolder, statePath } from "../host/state-folder.ts";
import { fillReserve } from "./reserve.ts";

test("a link in the reserve's place leads no write out of the root", (t) => {
  const folder = fs.mkdtempSync(join(tmpdir(), "reserve-"));
  t.after(() => fs.rmSync(folder, { recursive: true }));
  const [root, outside] = [join(folder, "root"), join(folder, "outside")];
  fs.mkdirSync(root);
  fs.writeFileSync(outside, "");
  const files = new NodeFiles(root);
  const reserve = join(makePrivateFolder(files, statePath(files)), "reserve");
  fs.symlinkSync(outside, reserve);
  fillReserve(files);
  assert.deepEqual([fs.statSync(outside).size, fs.lstatSync(reserve).size], [0, 1024 * 1024]);
});
