// Runs a kubeconfig's exec plugin, as the cloud providers and kubelogin use them.

import { execFile } from "node:child_process";
import { dirname, resolve } from "node:path";
import { promisify } from "node:util";
import { codeOf, KubetrustError } from "../../core/base/errors.ts";
import type { Mapping } from "../../core/base/yaml.ts";
import { isMapping, listAt, stringAt, valueAt } from "../../core/base/yaml.ts";
import type { Credentials, Refresh } from "./transport.ts";

/** The function that gets a user's credentials from its plugin, if any. `cluster` is for `provideClusterInfo`. */
export function pluginOf(user: Mapping, source: string, cluster: Mapping): Refresh | undefined {
  const command = stringAt(user, "exec", "command");
  if (command === undefined) {
    const token = stringAt(user, "auth-provider", "config", "id-token");
    return token === undefined ? undefined : async (): Promise<Credentials> => ({ token });
  }
  const spec = { interactive: false, ...(valueAt(user, "exec", "provideClusterInfo") === true && { cluster }) };
  const variables = listAt(user, "exec", "env").map((each) => [stringAt(each, "name"), valueAt(each, "value") ?? ""]);
  const env = {
    ...process.env,
    ...Object.fromEntries(variables),
    KUBERNETES_EXEC_INFO: JSON.stringify({
      apiVersion: stringAt(user, "exec", "apiVersion"),
      kind: "ExecCredential",
      spec,
    }),
  };
  const program = command.includes("/") ? resolve(dirname(source), command) : command;
  const failure = (why: string): KubetrustError =>
    new KubetrustError(`the credential plugin ${command} of ${source} failed: ${why}`, {
      fix: stringAt(user, "exec", "installHint"),
    });

  async function run(): Promise<Mapping> {
    const running = promisify(execFile)(program, listAt(user, "exec", "args").map(String), { env });
    running.child.stdin?.end();
    const { stdout } = await running.catch((error: unknown) => {
      // Node's own message quotes the arguments, which may hold a secret.
      const why =
        stringAt(error, "stderr")?.trim() || `it ended with ${valueAt(error, "code") ?? valueAt(error, "signal")}`;
      throw failure(codeOf(error) === "ENOENT" ? "it is not installed" : why.slice(0, 500));
    });
    const status = statusIn(stdout);
    if (!isMapping(status)) throw failure("it did not print an ExecCredential");
    return status;
  }

  let last: Mapping | undefined;
  return async (refused) => {
    const isCurrent = Date.parse(stringAt(last, "expirationTimestamp") ?? "") > Date.now();
    if (refused || !isCurrent) last = await run();
    const [certificate, key] = [stringAt(last, "clientCertificateData"), stringAt(last, "clientKeyData")];
    return { token: stringAt(last, "token"), ...(certificate && { certificate, key }) };
  };
}

/** Parse errors are dropped, because they would quote the plugin's output, which holds its token. */
function statusIn(output: string): unknown {
  try {
    return valueAt(JSON.parse(output), "status");
  } catch {
    return undefined;
  }
}
