// Preloaded into the command (NODE_OPTIONS=--require) to bring about what a test can't wait for.
// LAB_CLOCK=ms shifts the date; LAB_CLOCK=/file does so by the number in that file, which a test may change.
// LAB_FAULT=KIND:N hits the Nth call that changes the disk:
// "kill" ends the process before it ("rename" too, but counts only renames),
// "once" fails that call, and "full" fails every write from then on.
const fs = require("node:fs");

const clock = process.env.LAB_CLOCK;
const shift = () => Number(clock.startsWith("/") ? fs.readFileSync(clock, "utf8") : clock);
if (clock) {
  const RealDate = Date;
  globalThis.Date = class extends RealDate {
    constructor(...args) {
      super(...(args.length > 0 ? args : [RealDate.now() + shift()]));
    }
    static now() {
      return RealDate.now() + shift();
    }
  };
}

const [kind, at] = (process.env.LAB_FAULT ?? "").split(":");
const { writeSync } = fs;
let calls = 0;
let depth = 0;
const CHANGING = ["mkdirSync", "openSync", "writeFileSync", "fsyncSync", "fchmodSync", "renameSync", "rmSync"];
for (const name of kind ? CHANGING : []) {
  const real = fs[name];
  fs[name] = (...args) => {
    const isIdle =
      (kind === "rename" && name !== "renameSync") ||
      (kind === "once" && (name === "openSync" || name === "writeFileSync")) ||
      (name === "openSync" && !String(args[1]).includes("w")) ||
      (name === "rmSync" && !fs.existsSync(args[0])) ||
      (name === "mkdirSync" && fs.existsSync(args[0])) ||
      (name === "fsyncSync" && kind !== "once");
    if (depth === 0 && !isIdle && ++calls >= Number(at)) {
      const isFirst = calls === Number(at);
      if (isFirst) writeSync(2, `lab: fault at ${name}\n`);
      if (kind === "kill" || kind === "rename") process.kill(process.pid, "SIGKILL");
      if (isFirst || (kind === "full" && name !== "rmSync")) {
        throw Object.assign(new Error("injected"), { code: kind === "full" ? "ENOSPC" : "EROFS" });
      }
    }
    depth++;
    try {
      return real(...args);
    } finally {
      depth--;
    }
  };
}

// LAB_COPIES=TREE:FOLDER copies the tree before each rename. Each copy is what a kill at that point leaves, from one run.
const [tree, copies] = (process.env.LAB_COPIES ?? "").split(":");
if (copies) {
  const { renameSync } = fs;
  let count = 0;
  fs.renameSync = (...args) => {
    require("node:child_process").execFileSync("cp", ["-a", tree, `${copies}/${count++}`]);
    return renameSync(...args);
  };
}
