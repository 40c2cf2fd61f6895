// Plans and carries out `kubeconfig renew`. The question and the wait for approval come before the node's lock is
// taken, so that neither holds up the node's own renewals.
import { formatDuration, formatTime, HOUR, MINUTE } from "../../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import { BACKDATING, issuedAt } from "../../../core/issuance/lifetime.ts";
import { sameContent } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { type Certificate, type Certificates, formatCertificates } from "../../../core/x509/certificate.ts";
import { clientKeyFault } from "../../../core/x509/csr.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { formatPrivateKey, generateKey, type KeyType, successorType } from "../../../core/x509/key.ts";
import { verifyChain } from "../../../core/x509/verify.ts";
import { rediscover } from "../../../system/layouts/discover.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { withNode } from "../../../system/node/apply.ts";
import { ExpectedContents } from "../../../system/transaction/assumptions.ts";
import { commit } from "../../../system/transaction/commit.ts";
import { chooseIssuer, type IssuerChoice } from "./choose-issuer.ts";
import { type CaUpdate, examine, requireNotNodes, type VerifiedUser } from "./examine.ts";
import { UserKubeconfig } from "./file.ts";
import { leakedOn, type Order, type UserIssuer } from "./issuer.ts";
import { record } from "./record.ts";
import { certificateTarget, writesFor } from "./writes.ts";

const COMMAND = "kubeconfig renew";

export interface RenewRequest extends IssuerChoice {
  /** The paths as the user typed them. */
  readonly paths: readonly string[];
  /** The user entries to renew. The default is all of this cluster's. */
  readonly users?: readonly string[] | undefined;
  /** The default is each old certificate's lifetime. */
  readonly validity?: number | undefined;
  readonly newKey?: boolean | undefined;
  readonly keyType?: KeyType | undefined;
}

export interface UserRenewal extends Order {
  /** Several entries share a renewal if they refer to the same certificate file. */
  readonly users: readonly VerifiedUser[];
  readonly isNewKey: boolean;
}

export interface RenewPlan {
  readonly issuer: UserIssuer;
  readonly renewals: readonly UserRenewal[];
  readonly updates: readonly CaUpdate[];
  /** The files that will be replaced. */
  readonly paths: readonly string[];
  readonly warnings: readonly Notice[];
}

export interface RenewOutcome {
  readonly issued: ReadonlyMap<UserRenewal, Certificates>;
  readonly backup: string | undefined;
  readonly warnings: readonly Notice[];
}

/** Plans the renewal of all of the files or none. It writes nothing, on disk or in the cluster. */
export async function planRenew(node: NodeGraph, request: RenewRequest): Promise<RenewPlan> {
  const read = request.paths.map((typed) => new UserKubeconfig(node.files, typed));
  const files = [...new Map(read.map((file) => [file.target.path, file])).values()];
  const [first] = files;
  if (!first) throw new InputError("there is no kubeconfig to renew");
  for (const { path, target } of files) requireNotNodes(node, target.path, path);
  const names = files.flatMap(({ config }) => config.users.map(({ name }) => name));
  const absent = request.users?.find((name) => !names.includes(name));
  if (absent !== undefined) throw new InputError(`there is no user "${absent}"`, { fix: suggestion(absent, names) });

  const issuer = await chooseIssuer(node, first, request);
  const examined = files.map((file) => examine(node, file, issuer.cas, request.users));
  const groups = new Map<unknown, [VerifiedUser, ...VerifiedUser[]]>();
  for (const user of examined.flatMap(({ users }) => users)) {
    const id = certificateTarget(user)?.path ?? user;
    groups.set(id, [user, ...(groups.get(id) ?? [])]);
  }
  const renewals = await Promise.all([...groups.values()].map((users) => renewalOf(users, files, request)));
  for (const renewal of renewals) await issuer.check(renewal);

  // A file that can't be edited is found now, before anything is issued.
  const updates = examined.flatMap((each) => each.updates);
  const standIns = renewals.flatMap(({ users, isNewKey }, index) =>
    users.map((user) => ({ user, certificates: `certificate ${index}`, key: isNewKey ? `key ${index}` : undefined })),
  );
  const warnings = [...issuer.warnings, ...examined.flatMap((each) => each.warnings), ...renewals.flatMap(cautions)];
  return { issuer, renewals, updates, paths: writesFor(standIns, updates).map(({ path }) => path), warnings };
}

/** Issuers backdate by different amounts, so a long lifetime is rounded, and does not drift from renewal to renewal. */
function lifetimeOf(certificate: Certificate): number {
  const lifetime = certificate.notAfter.getTime() - issuedAt(certificate).getTime();
  const unit = lifetime > 6 * HOUR ? HOUR : MINUTE;
  return Math.max(1, Math.round(lifetime / unit)) * unit;
}

async function renewalOf(
  users: readonly [VerifiedUser, ...VerifiedUser[]],
  files: readonly UserKubeconfig[],
  { validity, newKey, keyType }: RenewRequest,
): Promise<UserRenewal> {
  const [{ certificate: old, key }] = users;
  const order = { users, old, oldKey: key, validity: validity ?? lifetimeOf(old) };
  if (!newKey && !keyType) {
    const fault = clientKeyFault(key);
    if (fault) throw new InputError(`the key of "${old.subject}" is refused: ${fault}`, { fix: "add --new-key" });
    return { ...order, key, isNewKey: false };
  }
  for (const user of users) requireKeyReplaceable(user, users, files);
  return { ...order, key: await generateKey(keyType ?? successorType(key)), isNewKey: true };
}

/** A key that is kept in a file is never embedded instead, since more people may be able to read the kubeconfig. */
function requireKeyReplaceable(
  user: VerifiedUser,
  together: readonly VerifiedUser[],
  files: readonly UserKubeconfig[],
): void {
  const { key } = user.stored;
  const fix = "keep the key: leave out --new-key and --key-type";
  if (user.file.referent(user.entry.key) !== undefined && !key.target)
    throw new InputError(`${key.source} does not belong to the owner of ${user.file.path} alone`, { fix });
  const replaced = [key.target?.path, certificateTarget(user)?.path].flatMap((path) => path ?? []);
  for (const file of replaced.length > 0 ? files : []) {
    const other = file.config.users.find(
      (entry) =>
        !together.some((each) => each.entry === entry) &&
        [entry.key, entry.certificate].some((field) => replaced.includes(file.referent(field) ?? "")),
    );
    if (other)
      throw new InputError(
        `a new key for "${user.entry.name}" would break user "${other.name}" of ${file.path}, which shares its files`,
        { fix },
      );
  }
}

function cautions({ old, users }: UserRenewal): Notice[] {
  const expired = {
    message: `"${old.subject}" expired at ${formatTime(old.notAfter)}, so renewing it gives the user access again`,
  };
  const masters = { message: "system:masters bypasses authorization, and a client certificate can't be revoked" };
  return [
    ...(old.notAfter < new Date() ? [expired] : []),
    ...(detailsOf(old).organizations.includes("system:masters") ? [masters] : []),
    ...users
      .filter((user) => user.file.referent(user.entry.certificate) !== undefined && !certificateTarget(user))
      .map(({ file, stored }) => ({
        message: `${stored.certificate.source} is another user's or holds CAs too, so it stays, and ${file.path} embeds the new certificate`,
      })),
  ];
}

export async function applyRenew(
  node: NodeGraph,
  plan: RenewPlan,
  progress: (message: string) => void,
): Promise<RenewOutcome> {
  const { issuer, renewals, updates } = plan;
  const targets = renewals.flatMap(({ users }) =>
    users.flatMap(({ file, stored }) => [file.target, stored.certificate.target ?? [], stored.key.target ?? []].flat()),
  );
  const expected = new ExpectedContents(
    { ...node, contents: new Map(targets.map(({ path, bytes }) => [path, bytes])) },
    [],
  );
  const issued = new Map<UserRenewal, Certificates>();
  const warnings: Notice[] = [];
  const issueAll = async (): Promise<void> => {
    requireSameCas(node, issuer);
    expected.require();
    for (const renewal of renewals) {
      const asked = new Date();
      const certificates = await issuer.issue(renewal);
      const now = new Date();
      warnings.push(
        ...(await record(node.files, { certificate: certificates[0], issuedAt: now, how: COMMAND }, issuer.client)),
      );
      warnings.push(...checkIssued(certificates, renewal, issuer, asked));
      issued.set(renewal, certificates);
    }
  };

  if (issuer.via === "csr-api") await issueAll();
  return withNode(node.files, { command: COMMAND, progress }, async () => {
    if (issuer.via === "ca") await issueAll();
    const credentials = [...issued].flatMap(([{ users, key, isNewKey }, certificates]) =>
      users.map((user) => ({
        user,
        certificates: formatCertificates(certificates),
        key: isNewKey ? formatPrivateKey(key) : undefined,
      })),
    );
    const info = { command: COMMAND, reason: "a person's certificate is renewed", keep: true, restarts: [] };
    return { issued, warnings, backup: commit(node.files, writesFor(credentials, updates), info, expected)?.id };
  });
}

/** A rotation may have begun or gone on while the question was open. */
function requireSameCas(before: NodeGraph, { cas }: UserIssuer): void {
  const node = rediscover(before);
  const isSame = [...before.materials.values()].every(
    (each) => each.kind === "credential" || sameContent(each, node.materials.get(each.name)),
  );
  if (isSame && leakedOn(node).every((id) => cas.leaked.includes(id))) return;
  throw new KubetrustError("the node's CAs have changed since they were read, so nothing was issued", {
    fix: "run this again",
    failure: "changed-meanwhile",
  });
}

/** Throws if the API server would refuse a new certificate, and warns if it will work for less long than was asked. */
function checkIssued(
  [certificate, ...intermediates]: Certificates,
  { validity }: Order,
  { cas, via }: UserIssuer,
  asked: Date,
): Notice[] {
  const { subject, notAfter } = certificate;
  const { chain, faults } = verifyChain(certificate, {
    intermediates,
    roots: cas.accepted,
    usage: "client",
    now: new Date(),
  });
  const leak = chain.some(({ keyId }) => cas.leaked.includes(keyId)) ? "its CA's key has leaked" : undefined;
  const fault = faults[0]?.message ?? leak;
  if (fault) {
    throw new KubetrustError(`the new certificate for "${subject}" is not used, and no file was changed: ${fault}`, {
      fix: "compare this machine's clock with the control plane's, and run kubetrust doctor there",
    });
  }
  const lifetime = notAfter.getTime() - Math.min(asked.getTime(), issuedAt(certificate).getTime());
  const endsWithCa = chain.slice(1).some((ca) => ca.notAfter <= notAfter);
  const cause =
    via === "ca" || endsWithCa
      ? "it expires with its CA"
      : "the signer's limit is --cluster-signing-duration of kube-controller-manager";
  const shortened = {
    message: `"${subject}" got ${formatDuration(lifetime)} and not ${formatDuration(validity)}: ${cause}`,
  };
  const outgoing = {
    message: `a rotation is replacing the CA that has signed "${subject}", so the certificate stops working at retire`,
    fix: "renew it again after switch",
  };
  return [
    ...(lifetime < validity - BACKDATING - MINUTE ? [shortened] : []),
    ...(chain[1]?.keyId === cas.outgoing && cas.outgoing !== undefined ? [outgoing] : []),
  ];
}
