import { homedir } from "node:os";
import { join } from "node:path";
import type { KeyType } from "../../../core/x509/key.ts";
import type { HoldOptions } from "../../../features/rotation/cluster/hold.ts";
import { adminCopies } from "../../../features/rotation/node/state.ts";
import type { Phase } from "../../../features/rotation/plan/model.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import { discoverNode } from "../../../system/layouts/discover.ts";
import type { DiscoveryOptions } from "../../../system/layouts/machine.ts";
import type { ManagementSettings } from "../../../system/node/cluster-api/management.ts";
import type { ChangeFlags } from "../options/change.ts";
import type { NodeOptions } from "../options/common.ts";
import type { OutputFormat } from "../output/terminal.ts";

export interface RotateFlags extends NodeOptions, ChangeFlags, HoldOptions, ManagementSettings {
  readonly yes?: boolean;
  readonly until?: Phase;
  readonly status?: boolean;
  readonly resume?: boolean;
  readonly abort?: boolean;
  readonly extend?: boolean;
  readonly compromised?: boolean;
  readonly newCert?: string;
  readonly newKey?: string;
  /** This and the next hold URIs by the CA's name. */
  readonly caKeys?: Readonly<Record<string, string>>;
  readonly newCaKey?: Readonly<Record<string, string>>;
  readonly request?: string;
  readonly commonName?: string;
  readonly allowClientCa?: boolean;
  /** This and the next two hold key ids. */
  readonly retire?: string[];
  readonly keepCa?: string[];
  readonly dropCa?: string[];
  readonly validity: number;
  readonly keyType?: KeyType;
  readonly alsoUpdate?: string[];
  readonly export?: string;
  readonly exportPublic?: string;
  readonly from?: string;
  readonly wait?: boolean;
  readonly dropCrossSigned?: boolean;
  readonly output: OutputFormat;
}

/**
 * The discovery options include the user's own copy of `admin.conf`, which is easy to forget and would stop working.
 */
export function discoveryOf(
  files: NodeFiles,
  { certDir, caKeys, alsoUpdate = [] }: Pick<RotateFlags, "certDir" | "caKeys" | "alsoUpdate">,
): DiscoveryOptions {
  // A file that the user names must be a copy.
  if (alsoUpdate.length > 0) discoverNode(files, { certDir, alsoUpdate });
  const own = adminCopies(files, certDir, [join(homedir(), ".kube/config")]);
  return { certDir, caKeys, alsoUpdate: [...new Set([...alsoUpdate, ...own].map((path) => files.nodePath(path)))] };
}
