// Preloaded into the command by scripts/warm.mjs: saves the bytecode that a run has compiled.
const { mkdirSync, writeFileSync } = require("node:fs");
const vm = require("node:vm");

const folder = `${__dirname}/../dist/bytecode`;
mkdirSync(folder, { recursive: true });
vm.Script = class extends vm.Script {
  constructor(source, options) {
    super(source, options);
    process.on("exit", () => writeFileSync(`${folder}/${options.filename}`, this.createCachedData()));
  }
};
