import { type Command, Option } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { decodeText, isPemContent, shellQuote } from "../../../core/base/text.ts";
import { MAX_CSR_BYTES, parseCsr } from "../../../core/x509/csr.ts";
import { type CertificateInput, readCertificateInput } from "../../../core/x509/formats/input.ts";
import { type KeyType, parsePrivateKey } from "../../../core/x509/key.ts";
import {
  type CreateRequest,
  createKubeconfig,
  type Pair,
  type Signing,
} from "../../../features/bundles/kubeconfig-create.ts";
import { record } from "../../../features/bundles/users/record.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { MAX_BYTES, readBytes } from "../../../system/host/read-file.ts";
import { readSource, readTrustSources, type TrustSources } from "../../../system/kube/sources.ts";
import { readNode } from "../../../system/layouts/discover.ts";
import { type CaKeyFlags, caKeyOption } from "../options/ca-key.ts";
import { addClusterOptions, type ClusterOptions } from "../options/cluster.ts";
import {
  addExamples,
  addNodeOptions,
  keyTypeOption,
  listOption,
  type NodeOptions,
  validityOption,
} from "../options/common.ts";
import { addTrustOptions } from "../options/trust.ts";
import { reportExpiries } from "../output/ends.ts";
import { note, warn } from "../output/terminal.ts";

interface Flags extends CaKeyFlags, NodeOptions, TrustSources, ClusterOptions {
  readonly server?: string;
  readonly tlsServerName?: string;
  readonly clusterName: string;
}

interface SigningFlags extends Flags {
  readonly validity: number;
  readonly keyType?: KeyType;
  readonly signer?: string;
  readonly signerKey?: string;
  readonly name?: string;
  readonly group?: string[];
  readonly csr?: string;
  readonly clientKey?: string;
}

interface BootstrapFlags extends Flags {
  readonly token?: string;
  readonly tokenFile?: string;
  readonly clientCert?: string;
  readonly clientKey?: string;
}

export function defineCreate(create: Command): void {
  const server = "--server https://api.example.com:6443";
  const admin = create
    .command("admin")
    .description("Print a kubeconfig for an administrator, with a new client certificate");
  addCommonOptions(addSigningOptions(admin, "1y")).action(runSigned);
  addExamples(admin, `kubetrust kubeconfig create admin ${server}`);

  const bootstrap = create
    .command("bootstrap")
    .description("Print a kubeconfig for a kubelet's TLS bootstrap, with a token or a client certificate")
    .addOption(new Option("--token <token>", "a bootstrap token").conflicts(["tokenFile", "clientCert"]))
    .addOption(
      new Option("--token-file <file>", "a file that holds the token; - reads standard input").conflicts("clientCert"),
    )
    .option("--client-cert <source>", "a client certificate, in place of a token")
    .option("--client-key <source>", "its key (default: from the same source)");
  addCommonOptions(bootstrap).action(runBootstrap);
  addExamples(bootstrap, `kubetrust kubeconfig create bootstrap ${server} --token "$(kubeadm token create)"`);

  const user = create
    .command("user")
    .description("Print a kubeconfig for a named user, with a new client certificate")
    .requiredOption("--name <name>", "the user's name")
    .addOption(listOption("--group <name>", "one of the user's groups"))
    .addOption(
      new Option(
        "--csr <file>",
        "the user's own certificate signing request in PEM or DER; - reads standard input",
      ).conflicts("keyType"),
    )
    .option(
      "--client-key <path>",
      "with --csr, the path of the key on the user's machine (default: NAME.key beside the kubeconfig)",
    );
  addCommonOptions(addSigningOptions(user, "30d")).action(runSigned);
  addExamples(
    user,
    `kubetrust kubeconfig create user --name ci --group deployers --validity 8h ${server}`,
    `kubetrust kubeconfig create user --name alice --group developers --csr alice.csr ${server}`,
  );
  addExamples(create, `kubetrust kubeconfig create admin ${server}`);
}

function addSigningOptions(command: Command, validity: string): Command {
  return command
    .addOption(validityOption("--validity <duration>", "the certificate's lifetime", validity))
    .addOption(keyTypeOption("that of the CA"))
    .addOption(caKeyOption().conflicts(["signer", "signerKey"]))
    .option("--signer <source>", "the CA that signs clients (default: the node's cluster CA)")
    .option("--signer-key <source>", "its key (default: from the same source)");
}

function addCommonOptions(command: Command): Command {
  command
    .option("--server <url>", "the API server (default: as in the node's admin.conf)")
    .option("--tls-server-name <name>", "the name to ask for and verify, if that is not the server's host")
    .option("--cluster-name <name>", "the name of the cluster entry", "kubernetes");
  return addNodeOptions(addClusterOptions(addTrustOptions(command), false));
}

export async function readPair(source: string, keySource: string | undefined, access: ClusterOptions): Promise<Pair> {
  const certificates = await readSource(source, ["tls.crt", "ca.crt"], access);
  // A file is read only once, because it may be a pipe. In a Secret, the private key is a separate entry.
  const isObject = /^(secret|configmap):/i.test(source);
  const keyFrom = keySource ?? (isObject ? source.split(":", 2).join(":") : undefined);
  const key = keyFrom === undefined ? certificates : await readSource(keyFrom, ["tls.key", "ca.key"], access);
  const input: CertificateInput = readCertificateInput(certificates.bytes, certificates.source);
  if (key === certificates && !input.isPem && input.otherBlocks.length === 0) {
    throw new InputError(`${certificates.source} is DER or PKCS#7, which holds no private key`, {
      fix: "give the key as well, with --signer-key or --client-key",
    });
  }
  return {
    source: certificates.source,
    certificates: input.certificates,
    key: parsePrivateKey(key.bytes, key.source),
  };
}

async function print(flags: Flags, credential: CreateRequest["credential"]): Promise<void> {
  const given = await readTrustSources(flags, flags);
  const node = readNode(new NodeFiles(flags.root), { certDir: flags.certDir, caKeys: flags.caKeys });
  const now = new Date();
  const { text, installed, warnings, issued } = await createKubeconfig(node, { ...flags, given, credential, now });
  const how = `kubeconfig create ${"user" in credential && credential.user ? "user" : "admin"}`;
  if (issued) warnings.push(...(await record(node.files, { certificate: issued, issuedAt: now, how })));
  reportExpiries(installed, now, { warnings });
  process.stdout.write(text);
}

async function runSigned(flags: SigningFlags): Promise<void> {
  const { name, validity, keyType, signerKey } = flags;
  const groups = (flags.group ?? []).flatMap((list) => list.split(",")).map((group) => group.trim());
  if ([name, ...groups].some((word) => word?.trim() === "")) throw new InputError("--name and --group can't be empty");
  const source = flags.signer ?? (signerKey && flags.clusterCa);
  if (signerKey && !source) throw new InputError("--signer-key needs --signer or --cluster-ca");
  const signer = source ? await readPair(source, signerKey, flags) : undefined;
  const user = name === undefined ? undefined : { commonName: name, organizations: groups };
  const csr = readRequest(flags);
  await print(flags, { user, validity, keyType, signer, csr });
  if (!csr) return;
  const command = `kubectl --kubeconfig FILE config set-credentials --client-key KEY -- ${shellQuote(name ?? "")}`;
  const place = `${csr.keyPath}${csr.keyPath.startsWith("/") ? "" : " beside it"}`;
  note(`this kubeconfig holds no key; to finish it, the person saves their key as ${place}, or runs: ${command}`);
}

function readRequest({ csr, clientKey, name = "" }: SigningFlags): Signing["csr"] {
  if (csr === undefined) {
    if (clientKey !== undefined) throw new InputError("--client-key needs --csr");
    return undefined;
  }
  const keyPath = clientKey ?? `${name.replace(/[^\p{L}\p{N}@._-]/gu, "_")}.key`;
  if (keyPath.trim() === "" || keyPath.startsWith("~") || isPemContent(keyPath)) {
    throw new InputError("--client-key takes the path of the key on the person's machine, and kubectl expands no ~", {
      fix: "give an absolute path, or one relative to the kubeconfig",
    });
  }
  const [bytes, source] = [readBytes(csr, MAX_CSR_BYTES), csr === "-" ? "standard input" : csr];
  const request = parseCsr(bytes, source);
  if (bytes.includes("PRIVATE KEY-----"))
    warn(
      `${source} also holds a private key, which was not used`,
      "if it was sent to you, ask for a new request with a new key",
    );
  return { ...request, source, keyPath };
}

async function runBootstrap(flags: BootstrapFlags): Promise<void> {
  const { tokenFile, clientCert, clientKey } = flags;
  if (clientKey !== undefined && clientCert === undefined) warn("--client-key does nothing without --client-cert");
  // The name is not quoted: it may be the token itself.
  const stored = tokenFile === undefined ? undefined : readBytes(tokenFile, MAX_BYTES, "the file of --token-file");
  const token = (stored ? decodeText(stored) : flags.token)?.trim();
  if (clientCert !== undefined) await print(flags, { pair: await readPair(clientCert, clientKey, flags) });
  else if (token === undefined)
    throw new InputError("a bootstrap kubeconfig needs --token, --token-file or --client-cert");
  else if (/^[!-~]+$/.test(token)) await print(flags, { token });
  else throw new InputError("the token is empty, or holds a space or a character that no token has");
  warn(
    "never use this as a kubeadm join discovery file: kubeadm would make each of its CAs a client CA of the kubelet",
    "give it to the kubelet alone, as its --bootstrap-kubeconfig",
  );
}
