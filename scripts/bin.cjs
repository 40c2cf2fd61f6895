#!/usr/bin/env node
// Starts kubetrust.cjs with Node's compile cache, which serves only the files that are loaded after it is turned on.
// The cache is kept beside the program, since whoever may write there could change the program anyway. Node's default is
// a folder in /tmp, where another user could plant code for root. Node 20 has no such cache.
require("node:module").enableCompileCache?.(`${__dirname}/compile-cache`);
require("./kubetrust.cjs");
