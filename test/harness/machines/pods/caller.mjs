// Runs in a pod. Every second it calls the API through its Service, on a new connection, with the mounted CA and token.
// Any request to port 8080 is answered with what it has seen.
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { get } from "node:https";
import { setTimeout as sleep } from "node:timers/promises";

const mounted = (name) => readFileSync(`/var/run/secrets/kubernetes.io/serviceaccount/${name}`, "utf8");
const seen = { successes: 0, failures: [] };

function call() {
  return new Promise((resolve, reject) => {
    const headers = { authorization: `Bearer ${mounted("token")}` };
    // An anonymous client may not read /api, so 200 means that the token was accepted.
    const url = `https://${process.env.KUBERNETES_SERVICE_HOST}/api`;
    get(url, { ca: mounted("ca.crt"), headers, agent: false, timeout: 30_000 }, (response) => {
      response.resume();
      if (response.statusCode === 200) resolve();
      else reject(new Error(`GET /api: ${response.statusCode}`));
    })
      .on("timeout", function () {
        this.destroy(new Error("no answer"));
      })
      .on("error", reject);
  });
}

createServer((_, response) => response.end(JSON.stringify(seen))).listen(8080);
for (;;) {
  await call().then(
    () => seen.successes++,
    (error) => seen.failures.push(`${new Date().toISOString()} ${error.message}`),
  );
  await sleep(1000);
}
