// A stand-in for a kubelet's HTTPS server, which the real kubelet starts only with a container runtime. It chooses its
// certificate as the kubelet does, when it starts. SIGHUP restarts it, and /run/served gets a line for each start.
const fs = require("node:fs");
const { createServer } = require("node:https");

const PKI = "/var/lib/kubelet/pki";

function start() {
  const config = fs.readFileSync("/var/lib/kubelet/config.yaml", "utf8");
  // With /run/stubborn, it behaves like a kubelet whose unit file overrides its configuration.
  const bootstraps = /^serverTLSBootstrap: true$/m.test(config) && !fs.existsSync("/run/stubborn");
  const names = bootstraps
    ? ["kubelet-server-current.pem", "kubelet-server-current.pem"]
    : ["kubelet.crt", "kubelet.key"];
  const [cert, key] = names.map((name) =>
    fs.existsSync(`${PKI}/${name}`) ? fs.readFileSync(`${PKI}/${name}`) : undefined,
  );
  const server = createServer({ cert, key }, (request, response) => {
    response.statusCode = fs.existsSync("/run/failing") ? 500 : 200;
    response.end(request.url.startsWith("/containerLogs/") ? "a line of the log\n" : "ok");
  });
  server.listen(10250, () => fs.appendFileSync("/run/served", `${cert ? names[0] : "nothing"}\n`));
  process.once("SIGHUP", () => {
    server.close(start);
    server.closeAllConnections();
  });
}

fs.writeFileSync("/run/kubelet.pid", `${process.pid}`);
start();
