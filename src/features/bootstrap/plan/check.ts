// Runs the trust checks of a render, so that a problem is found now and not at the node's first boot.
import { YEAR } from "../../../core/base/duration.ts";
import { InputError } from "../../../core/base/errors.ts";
import { issue } from "../../../core/issuance/issuing.ts";
import { type LinkFault, linkFaults } from "../../../core/trust/links.ts";
import { graphOf, type Link } from "../../../core/trust/model.ts";
import { selectNamed } from "../../../core/trust/sni.ts";
import { type Certificate, parseCertificates } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { leafIdentity } from "../../../core/x509/identity.ts";
import { describeKey, parsePrivateKey } from "../../../core/x509/key.ts";
import { parseSan } from "../../../core/x509/names.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import { type Config, textAt } from "./config/config.ts";
import { hasJinja } from "./config/jinja.ts";
import { namesOf } from "./config/merge.ts";
import type { ClusterInputs, Format, InputKeyPair } from "./inputs.ts";

export interface Checked {
  readonly inputs: ClusterInputs;
  readonly format: Format;
  /** The merged config, where the render holds one. */
  readonly config: Config | undefined;
  /** The CAs that the API server's clients will hold. */
  readonly trusted: readonly Certificate[];
  /** The CAs that client certificates are verified against. */
  readonly clientTrust: readonly Certificate[];
  readonly now: Date;
}

/** Throws for what cannot work, and returns warnings for the rest. */
export function checkRender(checked: Checked): string[] {
  return [checkAuthorities, checkClientTrust, checkConfig, checkServer, checkCredential].flatMap((check) =>
    check(checked),
  );
}

function checkAuthorities({ inputs: { rootCa, clientCa, clusterCas = [] }, now }: Checked): string[] {
  for (const pair of [rootCa, clientCa]) if (pair) requireSigner(pair, now);
  return clusterCas.flatMap((each) => timeFault(each, now) ?? []).map(({ message }) => `the CA ${message}`);
}

/**
 * Warns when a named certificate's CA is trusted for clients. That happens if it is listed as a cluster CA, or if it
 * comes after the signing CA in that CA's file.
 */
function checkClientTrust({ inputs, format, clientTrust }: Checked): string[] {
  if (format === "nodepool" || format === "k8s-snap") return [];
  const { rootCa, clientCa, named = [] } = inputs;
  const signers = [rootCa, clientCa].map((pair) => pair?.certificates[0].keyId);
  return named.flatMap(({ source, certificates: [, ...chain], authorities = [] }) =>
    [...chain, ...authorities]
      .filter(({ keyId }) => !signers.includes(keyId) && clientTrust.some((ca) => ca.keyId === keyId))
      .map(
        ({ subject }) =>
          `"${subject}", a CA of ${source}, is listed as a cluster CA, so kubelets accept clients that it signs; ` +
          "an outside CA belongs under cas.server",
      ),
  );
}

function requireSigner({ source, certificates: [certificate], key }: InputKeyPair, now: Date): void {
  if (!certificate.isCA) throw new InputError(`${source} starts with "${certificate.subject}", which is not a CA`);
  if (key && !certificate.matchesKey(key)) {
    throw new InputError(
      `the key given for ${source} is not the key of its first certificate, "${certificate.subject}"`,
      {
        fix: "give that CA's own key, and put the CA that signs first in its file",
      },
    );
  }
  const fault = timeFault(certificate, now);
  if (fault) throw new InputError(`${source}: ${fault.message}`);
}

/** A certificate and key of the merged config, unless either is a template. */
function pairIn(config: Config | undefined, name: string): InputKeyPair | undefined {
  const [crt = "", key = ""] = ["crt", "key"].map((half) => config && textAt(config, `${name}-${half}`));
  if (!crt || hasJinja(crt + key)) return undefined;
  const source = `${name}-crt of the config`;
  const certificates = parseCertificates(crt, source);
  return { source, certificates, key: key ? parsePrivateKey(key, `${name}-key of the config`) : undefined };
}

/** The CA in the merged config. It is the document's CA, unless the user's config sets the certificate or the key. */
function mergedCa({ inputs, config }: Checked, name: "ca" | "client-ca"): InputKeyPair | undefined {
  if (!config) return undefined;
  const user = inputs.snap?.user.config ?? {};
  const given = name === "ca" ? inputs.rootCa : inputs.clientCa;
  if (!given || `${name}-crt` in user || `${name}-key` in user) return pairIn(config, name);
  return { ...given, certificates: [given.certificates[0]] };
}

function checkConfig(checked: Checked): string[] {
  const { inputs, format, config, now } = checked;
  if (config?.["datastore-type"] === "external" && !config["datastore-servers"]) {
    throw new InputError("the datastore is external, and the config has no datastore-servers", {
      fix: "set datastore-servers in the config, or read them with --from-cluster",
    });
  }
  const authorities = [
    { name: "ca", field: "cas.root", given: inputs.rootCa, signs: "apiserver" },
    { name: "client-ca", field: "cas.client", given: inputs.clientCa, signs: "admin-client" },
  ] as const;
  return authorities.flatMap(({ name, field, given, signs }) => {
    if (!config || !given) return [];
    const fix = `give the CA and its key as ${field}, and leave ${name}-crt and ${name}-key out of the config`;
    if (!config[`${name}-crt`])
      throw new InputError(`the config empties ${name}-crt, so the node would make a CA that nobody trusts`, { fix });
    const pair = mergedCa(checked, name);
    if (!pair) return [`${name}-crt or ${name}-key is a template, so it was not checked`];
    requireSigner(pair, now);
    if (!pair.key && !config[`${signs}-crt`]) {
      throw new InputError(`${given.source} has no key, so the node cannot issue ${signs}-crt`, {
        fix: `set ${field}.key, or put the certificates that this CA has signed in the config`,
      });
    }
    if (name === "ca" && pair.key && pair.certificates.length > 1) {
      throw new InputError(
        "ca-crt holds more than one certificate, which the controller-manager refuses to sign with",
        { fix },
      );
    }
    const warnings: string[] = [];
    const [[used], [described]] = [pair.certificates, given.certificates];
    if (used !== described && used.keyId !== described.keyId) {
      const message = `the config's ${name}-crt is not the CA in ${given.source}, so no kubeconfig made from that CA will work`;
      if (format !== "k8s-snap") throw new InputError(message, { fix });
      warnings.push(message);
    }
    if (pair.key && pair.key.asymmetricKeyType !== "rsa") {
      warnings.push(`${name}-key is ${describeKey(pair.key)}, and the snap is known to read only RSA keys`);
    }
    return warnings;
  });
}

/** A certificate such as the snap will issue for the API server, from the merged CA and SANs. */
function expectedServing(
  config: Config,
  { certificates: [certificate], key }: InputKeyPair,
  now: Date,
): InputKeyPair | undefined {
  // The endpoint is always among the SANs, so only a CA's name constraints can rule it out.
  if (!key || !detailsOf(certificate).nameConstraints) return undefined;
  const sans = namesOf(config).filter((name) => !hasJinja(name));
  const identity = leafIdentity({ commonName: "kube-apiserver", sans: sans.map(parseSan), usages: ["server"] });
  // The certificate is never stored or sent, so it reuses the CA's key to avoid generating one.
  const leaf = issue({ identity, key, validity: YEAR, now }, { name: "ca", certificate, chain: [], key });
  return { source: "the certificate that the node will issue", certificates: [leaf] };
}

function checkServer(checked: Checked): string[] {
  const { inputs, format, config, trusted, now } = checked;
  const { endpoint, named = [], serving, snap } = inputs;
  const ca = mergedCa(checked, "ca");
  // The k8s-snap format may use a CA other than the document's. `checkConfig` has already warned about that.
  const roots = format === "k8s-snap" ? [...trusted, ...(ca?.certificates ?? [])] : trusted;
  const requireTrusted = (presented: InputKeyPair, name?: string): void => {
    const [fault] = faultsOf(presented, roots, { usage: "server", name }, now);
    if (!fault) return;
    const uncovered = fault.code === "name-mismatch";
    const failure = uncovered
      ? `no certificate will cover the endpoint ${name}`
      : "a kubeconfig will not trust its server";
    throw new InputError(`${failure}: in ${presented.source}, ${fault.message}`, {
      fix: uncovered
        ? "reissue that certificate with the endpoint among its SANs, or correct the endpoint"
        : fault.code === "unknown-authority"
          ? "list the CA that signed it under cas.server, or under cas.kube if it is the cluster's own"
          : "replace that certificate or its CA",
    });
  };
  if (!endpoint) {
    for (const each of named) requireTrusted(each);
    return [];
  }
  const { host } = endpoint;
  const serves = named.filter(({ certificates, names = [] }) =>
    selectNamed([{ certificate: certificates[0], names }], host),
  );
  const usual =
    serving ?? pairIn(config ?? snap?.user.config, "apiserver") ?? (config && ca && expectedServing(config, ca, now));
  if (ca && !usual && serves.length === 0) requireTrusted(ca);
  for (const each of serves.length > 0 || !usual ? serves : [usual]) requireTrusted(each, host);
  // The snap's own certificate always has the endpoint, since a control-plane render puts it in extra-sans.
  if (serves.length > 0 || usual || snap) return [];
  if (named.length === 0)
    return inputs.credential ? [`${host} was not checked against a certificate: give servingCertificate`] : [];
  throw new InputError(
    `no certificate will cover the endpoint ${host}: no named certificate is served under that name`,
    {
      fix: "correct the endpoint, list it in a named certificate's names, or give the default one as servingCertificate",
    },
  );
}

function checkCredential({ inputs: { credential, snap }, clientTrust, trusted, now }: Checked): string[] {
  if (!credential || "token" in credential) return [];
  const { source, certificates, key } = credential;
  if (certificates[0].isCA || [...clientTrust, ...trusted].some((ca) => ca.isCA && key && ca.matchesKey(key))) {
    throw new InputError(`the kubelet's credential, ${source}, is a CA or has a CA's key`, {
      fix: "give a client certificate or a bootstrap token",
    });
  }
  return faultsOf(credential, clientTrust, { usage: "client" }, now).map(({ code, message }) => {
    // OpenShift signs bootstrap certificates with a CA that only its API server needs to know.
    if (code === "unknown-authority" && !snap)
      return `${source}: ${message} by this document; the API server must trust it`;
    throw new InputError(`the API server will refuse the kubelet: in ${source}, ${message}`);
  });
}

function faultsOf(
  presented: InputKeyPair,
  roots: readonly Certificate[],
  use: Pick<Link, "usage" | "name">,
  now: Date,
): LinkFault[] {
  const [certificate, ...chain] = presented.certificates;
  const location = { path: presented.source };
  const link = { presenter: "presenter", credential: "shown", verifier: "verifier", bundle: "trusted", ...use };
  const graph = graphOf(
    [
      {
        kind: "credential",
        name: "shown",
        location,
        keyLocation: location,
        certificate,
        chain,
        key: presented.key,
        renewer: "external",
      },
      { kind: "bundle", name: "trusted", location, certificates: roots },
    ],
    [],
    [link],
  );
  return linkFaults(graph, link, now);
}
