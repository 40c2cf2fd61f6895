// The runner loads this before a test file. A hook serves where a reporter would not: reports wait for the event loop.
import { afterEach } from "node:test";
import { testEnded } from "./progress.ts";

afterEach((t) => testEnded(t.name));
