// `repair key-file` ends the move of a CA's key into a signer: it records the signer, and removes the node's copies.

import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import { find } from "../../../core/trust/model.ts";
import type { Plan, Restart, Step } from "../../../core/trust/plan.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { rediscover } from "../../../system/layouts/discover.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { signersOffFlags, signersRestart } from "../../../system/node/request-signing.ts";
import { findSigningAgent } from "../../../system/node/signing-agent.ts";
import { probeSigner } from "../../../system/signers/probe.ts";
import { keyRecordWrite, readKeyRecord } from "../../../system/signers/record.ts";
import { openSigner } from "../../../system/signers/signer.ts";
import { unattendedNotices } from "../../../system/signers/unattended.ts";
import { commit } from "../../../system/transaction/commit.ts";
import { hasNeverRun } from "../../rotation/cluster/api.ts";
import { requireNoOtherUse } from "../../rotation/keys/files.ts";
import { type Purge, purgeKeys } from "../../rotation/keys/purge.ts";
import { readRotation } from "../../rotation/node/state.ts";

export interface KeyFileRepair {
  readonly dryRun?: boolean | undefined;
  /** Go on though no agent could use the signer. */
  readonly withoutAgent?: boolean | undefined;
}

/** The steps come before `removeKeyFile`, so the controller-manager can start after a crash at any point. */
export interface KeyFilePlan extends Plan {
  readonly name: string;
  readonly uri: string;
  readonly keyId: string;
  readonly keyPath: string;
  readonly hasFile: boolean;
}

export async function planKeyFile(node: NodeGraph, name: string, options: KeyFileRepair): Promise<KeyFilePlan> {
  const authority = find(node, "authority", name);
  const damage = node.damage.find((each) => each.name === name);
  if (damage) throw new KubetrustError(damage.message, { fix: damage.fix ?? "kubetrust doctor", failure: "damaged" });
  if (!authority)
    throw new InputError(`this node has no CA named "${name}"`, {
      fix: suggestion(name, node.layout.names.authorities),
    });
  if (readRotation(node.files))
    throw new KubetrustError("a CA rotation is under way", {
      fix: "finish it first: kubetrust rotate-ca --resume",
      failure: "rotation-in-progress",
    });
  const { keyId, publicKey } = authority.certificate;
  const recorded = readKeyRecord(node.files).get(keyId);
  const uri = node.options.caKeys?.[name] ?? recorded;
  if (uri === undefined)
    throw new InputError(`no signer is known for ${name}`, {
      fix: `add --ca-key ${name}=URI, with the URI of its key`,
    });
  if (authority.key) requireNoOtherUse(node, authority);
  // The probe has this shell's variables, which the agent may lack.
  const [lacking] = authority.key && !options.withoutAgent ? unattendedNotices(node.files, [uri]) : [];
  if (lacking) {
    throw new KubetrustError(lacking.message, {
      fix: [lacking.fix ?? [], "add --without-agent"].flat().join("; or "),
      failure: "refused",
    });
  }
  const restart = hasRole(node, name, "clientCa", "serverCa") ? signingRestart(node, keyId) : undefined;
  if (restart && !options.withoutAgent && !(await findSigningAgent(node))) {
    throw new KubetrustError(
      "without the key's file the controller-manager signs nothing, and no agent runs to sign requests in its place",
      { fix: "start one first, with: kubetrust schedule --install; or add --without-agent", failure: "refused" },
    );
  }
  const error = options.dryRun ? undefined : await probeSigner(openSigner(uri, publicKey));
  if (error) throw error;
  const reason = `the key of ${name} is at ${uri}`;
  const record: Step = { action: "write", materials: [], files: [keyRecordWrite(node.files, [[keyId, uri]])], reason };
  const steps = [...(recorded === uri ? [] : [record]), ...(restart ? [restart] : [])];
  return { steps, name, uri, keyId, keyPath: authority.keyLocation.path, hasFile: authority.key !== undefined };
}

/** The restart that a controller-manager needs if it signs with this key. */
function signingRestart(node: NodeGraph, keyId: string): Restart | undefined {
  const cas = [node.roles.clientCa, node.roles.serverCa].flatMap(
    (name) => find(node, "authority", name)?.certificate ?? [],
  );
  const moved = cas.filter((ca) => ca.keyId === keyId);
  return moved.length > 0 ? signersRestart(node, signersOffFlags(node, moved)) : undefined;
}

/** Removes the key's file and purges its copies, once the plan has been applied. The caller must hold the lock. */
export async function removeKeyFile(before: NodeGraph, { name, keyId, keyPath, hasFile }: KeyFilePlan): Promise<Purge> {
  const node = rediscover(before);
  const { files } = node;
  const reader = node.signingFlags.find(
    (each) => each.keyPath && files.realPath(each.keyPath) === files.realPath(keyPath),
  );
  if (hasFile && reader) {
    throw new KubetrustError(`${keyPath} is kept, since the controller-manager's flags still name it`, {
      fix: "run kubetrust restart, and then this again",
      failure: "restart-pending",
    });
  }
  const certDir = node.options.certDir && node.certDir;
  const info = { command: "repair", reason: "the key is in a signer", keep: false, restarts: [], certDir };
  if (hasFile) commit(files, [{ path: keyPath, content: undefined }], info);
  const managerKeys = before.signingFlags.flatMap((each) => each.keyPath ?? []);
  return await purgeKeys(node, [{ name, keyId }], managerKeys, !(await hasNeverRun(node)));
}
