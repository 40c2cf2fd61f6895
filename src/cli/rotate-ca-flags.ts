import { homedir } from "node:os";
import { join } from "node:path";
import type { HoldOptions } from "../cluster/rotation/holds.ts";
import { type DiscoveryOptions, discoverNode } from "../node/discover.ts";
import type { NodeFiles } from "../node/files.ts";
import { adminCopies } from "../node/rotation/state.ts";
import type { Phase } from "../trust/rotation/model.ts";
import type { KeyType } from "../x509/key.ts";
import type { ChangeFlags } from "./change-options.ts";
import type { NodeOptions } from "./options.ts";
import type { OutputFormat } from "./terminal.ts";

export interface RotateFlags extends NodeOptions, ChangeFlags, HoldOptions {
  readonly yes?: boolean;
  readonly until?: Phase;
  readonly status?: boolean;
  readonly resume?: boolean;
  readonly abort?: boolean;
  readonly extend?: boolean;
  readonly compromised?: boolean;
  readonly newCert?: string;
  readonly newKey?: string;
  readonly allowClientCa?: boolean;
  /** Key ids, as are the next two. */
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

/** The node, with the user's own copy of `admin.conf`: it would stop working, and they have most likely forgotten it. */
export function discoveryOf(files: NodeFiles, { certDir, alsoUpdate = [] }: RotateFlags): DiscoveryOptions {
  // A file that the user names must be a copy.
  if (alsoUpdate.length > 0) discoverNode(files, { certDir, alsoUpdate });
  const own = adminCopies(files, certDir, [join(homedir(), ".kube/config")]);
  return { certDir, alsoUpdate: [...new Set([...alsoUpdate, ...own].map((path) => files.nodePath(path)))] };
}
