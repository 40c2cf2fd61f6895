#!/usr/bin/env node
// Starts kubetrust.cjs with Node's compile cache, which serves only the files that are loaded after it is turned on.
// The cache is kept beside the program, in a folder that only its owner may enter. Node's default is
// a folder in /tmp, where another user could plant code for root. Node 20 has no such cache.
const umask = process.umask(0o077);
require("node:module").enableCompileCache?.(`${__dirname}/compile-cache`);
process.umask(umask);

// A few short commands have a smaller file, which is the same program without the other commands.
// The argument is only compared with the folder's names, so it can't name a file anywhere else.
const smaller = require("node:fs")
  .readdirSync(__dirname)
  .find((name) => name === `kubetrust-${process.argv[2]}.cjs`);
require(`./${smaller ?? "kubetrust.cjs"}`);
