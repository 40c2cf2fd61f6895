// One request to Vault or OpenBao. It goes straight to the server, through no proxy.
import { type IncomingMessage, request as requestPlain } from "node:http";
import { type RequestOptions, request as requestTls } from "node:https";
import { isIP } from "node:net";
import { checkServerIdentity } from "node:tls";
import { formatDuration } from "../../../core/base/duration.ts";
import { codeOf, messageOf } from "../../../core/base/errors.ts";
import { printable } from "../../../core/base/text.ts";
import { listAt } from "../../../core/base/yaml.ts";
import { SignerError } from "../../../core/x509/signer.ts";
import { ENVIRONMENT_FILE } from "../environment.ts";
import type { VaultSettings } from "./settings.ts";

const MAX_ANSWER = 4 * 1024 * 1024;

interface Answer {
  readonly status: number;
  readonly body: unknown;
  readonly location: string | undefined;
}

/** Posts `body`, or gets if there is none. The result is undefined if there is nothing at that path. */
export async function callVault(uri: string, settings: VaultSettings, path: string, body?: object): Promise<unknown> {
  const signal = AbortSignal.timeout(settings.timeout);
  const ask = (server: VaultSettings): Promise<Answer> =>
    exchange(server, path, body, signal).catch((error: unknown) => {
      throw connectionError(uri, server, error, signal);
    });
  const first = await ask(settings);
  const active = activeServer(settings, path, first);
  const answer = active ? await ask(active) : first;
  if (answer.status >= 200 && answer.status < 300) return answer.body ?? {};
  // A missing key has an empty list of errors, and a missing mount has a message.
  const errors = listAt(answer.body, "errors");
  if (answer.status === 404 && answer.body !== undefined && errors.length === 0 && !body) return undefined;
  throw refusal(uri, active ?? settings, answer.status, errors, `${body ? "update" : "read"} on ${path}`);
}

/** A standby server may redirect to the active one. As in Vault's own client, that is followed once, and never out of TLS. */
function activeServer(settings: VaultSettings, path: string, { status, location }: Answer): VaultSettings | undefined {
  const address = [301, 302, 307].includes(status) && settings.followsRedirect ? URL.parse(location ?? "") : null;
  const protocols = settings.address.protocol === "https:" ? ["https:"] : ["https:", "http:"];
  const end = `/v1/${path}`;
  if (!address || !protocols.includes(address.protocol) || !address.pathname.endsWith(end)) return undefined;
  return { ...settings, address: new URL(address.origin + address.pathname.slice(0, -end.length)) };
}

async function exchange(
  { address, token, namespace, serverName, ca, cert, key }: VaultSettings,
  path: string,
  body: object | undefined,
  signal: AbortSignal,
): Promise<Answer> {
  const host = address.hostname.replace(/^\[|\]$/g, "");
  const name = serverName ?? host;
  const isSocket = address.protocol === "unix:";
  const options: RequestOptions = {
    ...(isSocket ? { socketPath: address.pathname } : { host, port: address.port }),
    path: `${isSocket ? "" : address.pathname.replace(/\/+$/, "")}/v1/${path}`,
    method: body ? "POST" : "GET",
    headers: {
      "user-agent": "kubetrust",
      "x-vault-request": "true",
      ...(body && { "content-type": "application/json" }),
      ...(token && { "x-vault-token": token.value }),
      ...(namespace && { "x-vault-namespace": namespace }),
    },
    agent: false,
    signal,
  };
  const tls = {
    ca,
    cert,
    key,
    rejectUnauthorized: true,
    allowPartialTrustChain: true,
    servername: isIP(name) ? "" : name,
  };
  const response = await new Promise<IncomingMessage>((resolve, reject) => {
    const outgoing =
      address.protocol === "https:"
        ? requestTls({ ...options, ...tls, checkServerIdentity: (_, peer) => checkServerIdentity(name, peer) })
        : requestPlain(options);
    outgoing
      .on("response", resolve)
      .on("error", reject)
      .end(body && JSON.stringify(body));
  });
  const chunks: Buffer[] = [];
  let size = 0;
  for await (const chunk of response as AsyncIterable<Buffer>) {
    size += chunk.length;
    if (size > MAX_ANSWER) throw new Error("its answer is larger than the limit of 4 MiB");
    chunks.push(chunk);
  }
  const [status, location] = [response.statusCode ?? 0, response.headers.location];
  try {
    return { status, location, body: JSON.parse(Buffer.concat(chunks).toString()) };
  } catch {
    return { status, location, body: undefined };
  }
}

function serverOf({ address }: VaultSettings): string {
  return address.href.replace(/\/$/, "");
}

function connectionError(uri: string, settings: VaultSettings, error: unknown, signal: AbortSignal): SignerError {
  const server = serverOf(settings);
  if (signal.aborted) {
    return new SignerError(uri, "timeout", `${server} did not answer within ${formatDuration(settings.timeout)}`, {
      fix: "check the server and the network, or raise VAULT_CLIENT_TIMEOUT",
    });
  }
  const code = codeOf(error) ?? "";
  const cause = printable(messageOf(error).replace(/^.*SSL routines:[^:]*:([^:]*):.*$/s, "$1") || code);
  if (/CERT|SSL|TLS|SIGNATURE|EPROTO|x509/i.test(code)) {
    return new SignerError(uri, "settings", `TLS with ${server} failed: ${cause}`, {
      fix: "check VAULT_CACERT, VAULT_TLS_SERVER_NAME, VAULT_CLIENT_CERT and the clock; VAULT_SKIP_VERIFY is not read",
    });
  }
  return new SignerError(uri, "unreachable", `cannot reach ${server}: ${cause}`, {
    fix: "start the server, or check VAULT_ADDR and the network",
  });
}

function refusal(uri: string, settings: VaultSettings, status: number, errors: unknown[], right: string): SignerError {
  const { token } = settings;
  const server = serverOf(settings);
  // A proxy's answer may repeat the request.
  const said = token ? errors.join("; ").replaceAll(token.value, "[token]") : errors.join("; ");
  const words = printable(
    said
      .replace(/\d+ errors? occurred:|\*/g, "")
      .replace(/\s+/g, " ")
      .trim()
      .slice(0, 300),
  );
  const answered = `${server} answered ${status}${words && `: ${words}`}`;
  if (status === 503 && /sealed/i.test(words))
    return new SignerError(uri, "sealed", `${server} is sealed`, { fix: "unseal it: vault operator unseal" });
  if (status === 401 || status === 403) {
    const fix = token
      ? `check that the token of ${token.source} is still valid, and that its policy allows ${right}`
      : `no token was found: set VAULT_TOKEN or VAULT_TOKEN_PATH in ${ENVIRONMENT_FILE}, or run: vault login`;
    return new SignerError(uri, "forbidden", answered, { fix });
  }
  if (status >= 300 && status < 400) {
    return new SignerError(uri, "settings", `${server} answered with a redirect that is not followed`, {
      fix: "set VAULT_ADDR to the active server; only one redirect is followed, to the same path and never out of TLS",
    });
  }
  if (status === 404) {
    return new SignerError(uri, "missing-key", answered, {
      fix: "check the mount in the URI with `vault secrets list`, and VAULT_NAMESPACE",
    });
  }
  return new SignerError(uri, status >= 500 ? "unreachable" : "failed", answered, {
    fix: "check VAULT_ADDR, and look at the server's log",
  });
}
