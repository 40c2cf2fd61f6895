#!/usr/bin/env node
// Starts the command with Node's compile cache, which serves only the files that are loaded after it is turned on.
// The cache is kept beside the program, in a folder that only its owner may enter. Node's default is
// a folder in /tmp, where another user could plant code for root. Node 20 has no such cache.
const umask = process.umask(0o077);
require("node:module").enableCompileCache?.(`${__dirname}/compile-cache`);
process.umask(umask);

// A few short commands have a smaller file, which is the same program without the other commands and shell completion.
// The argument is only compared with the folder's names, so it can't name a file anywhere else.
const smaller = `kubetrust-${process.argv[2]}.cjs`;
const isCompleting = process.argv[1].endsWith("kubectl_complete-trust");
const hasSmaller = !isCompleting && require("node:fs").readdirSync(__dirname).includes(smaller);
require(`./${hasSmaller ? smaller : "kubetrust.cjs"}`);
