// Records the client certificates that were issued to people, so that the inventory can list what is no longer on any
// node. A record holds the certificate and never its key.

import { randomBytes } from "node:crypto";
import { renameSync, rmSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { DAY, formatTime } from "../../core/base/duration.ts";
import { KubetrustError } from "../../core/base/errors.ts";
import { isMapping, stringAt, valueAt } from "../../core/base/yaml.ts";
import { labelled } from "../../core/trust/labels.ts";
import { type Certificate, parseCertificates } from "../../core/x509/certificate.ts";
import type { NodeFiles } from "../../system/host/files.ts";
import { createDurably, makePrivateFolder, readState, statePath, syncFolder } from "../../system/host/state-folder.ts";
import { writeError } from "../../system/host/write-error.ts";
import { type ApiClient, isConflict } from "../../system/kube/client.ts";
import { type ApiObject, CONFIG_MAPS, describeObject, type ObjectRef } from "../../system/kube/resources.ts";

export interface Issued {
  readonly certificate: Certificate;
  readonly issuedAt: Date;
  /** The command that issued it, such as `kubeconfig create user`. */
  readonly how: string;
}

const VERSION = 1;
/** How long a record outlasts its certificate. */
const RETENTION = 30 * DAY;
const MAX_FILES = 5000;
/** A ConfigMap holds at most 1 MiB. */
const MAX_OBJECT_BYTES = 900_000;
const MAX_ATTEMPTS = 20;

/** The ConfigMap that records what was issued through the CSR API away from a node. */
export const ISSUED_OBJECT: ObjectRef = { namespace: "kube-system", name: "kubetrust-issued" };
/** This label marks the ConfigMap, and its value is the version of the format. */
export const ISSUED_LABEL = "kubetrust.dev/issued";

/** A record's name begins with its certificate's end, so sorting the names puts the first to expire first. */
const RECORD_NAME = /^(\d{12})-[0-9a-f]{64}\.json$/;

function nameOf({ notAfter, fingerprint }: Certificate): string {
  return `${String(Math.max(0, Math.floor(notAfter.getTime() / 1000))).padStart(12, "0")}-${fingerprint}.json`;
}

const endOf = (name: string): number => Number(RECORD_NAME.exec(name)?.[1]) * 1000;

function encode({ certificate, issuedAt, how }: Issued): string {
  return `${JSON.stringify({ version: VERSION, certificate: certificate.pem, issuedAt: formatTime(issuedAt), how })}\n`;
}

function decode(record: unknown, source: string, fix: string): Issued {
  try {
    const [certificate] = parseCertificates(stringAt(record, "certificate") ?? "", source);
    const issuedAt = new Date(stringAt(record, "issuedAt") ?? "");
    if (Number.isNaN(issuedAt.getTime())) throw new RangeError("unreadable time");
    return { certificate, issuedAt, how: stringAt(record, "how") ?? "" };
  } catch (cause) {
    throw new KubetrustError(`${source} is damaged`, { cause, fix, failure: "damaged" });
  }
}

/** The records to drop: those long expired, and then the first to expire until the others' sizes fit in `limit`. */
function surplus(sizes: ReadonlyMap<string, number>, added: string, limit: number, now: Date): string[] {
  let total = [...sizes.values()].reduce((sum, size) => sum + size, 0);
  return [...sizes.keys()].sort().filter((name) => {
    const isDropped = name !== added && (total > limit || endOf(name) + RETENTION < now.getTime());
    if (isDropped) total -= sizes.get(name) ?? 0;
    return isDropped;
  });
}

const countValid = (names: readonly string[], now: Date): number =>
  names.filter((name) => endOf(name) > now.getTime()).length;

const folderOf = (files: NodeFiles): string => statePath(files, "issued");
const namesIn = (files: NodeFiles): string[] => files.list(folderOf(files)).filter((name) => RECORD_NAME.test(name));
const byTime = (a: Issued, b: Issued): number => a.issuedAt.getTime() - b.issuedAt.getTime();

function readRecord(files: NodeFiles, name: string): Issued | undefined {
  const [path, fix] = [join(folderOf(files), name), "remove it; only the inventory reads it"];
  const record = readState(files, path, VERSION, fix);
  return record && decode(record, path, fix);
}

/** What was issued on this machine, oldest first. It throws if a record is damaged or of a newer version. */
export function readIssued(files: NodeFiles): Issued[] {
  return namesIn(files)
    .flatMap((name) => readRecord(files, name) ?? [])
    .sort(byTime);
}

/**
 * Adds a record to the machine's state folder. Each record is a file of its own, so issuers need no lock. It returns
 * the number of unexpired certificates whose records had to make room.
 */
export function recordOnNode(files: NodeFiles, issued: Issued, limit: number = MAX_FILES): number {
  const name = nameOf(issued.certificate);
  try {
    makePrivateFolder(files, statePath(files));
    const folder = makePrivateFolder(files, folderOf(files));
    const staged = join(folder, `.${randomBytes(8).toString("hex")}.new`);
    try {
      createDurably(staged, encode(issued));
      renameSync(staged, join(folder, name));
    } finally {
      rmSync(staged, { force: true });
    }
    syncFolder(folder);
    const sizes = new Map(namesIn(files).map((each) => [each, 1]));
    const dropped = surplus(sizes, name, limit, issued.issuedAt).filter((each) => isOwnRecord(files, each));
    for (const each of dropped) rmSync(join(folder, each), { force: true });
    return countValid(dropped, issued.issuedAt);
  } catch (cause) {
    throw writeError(`cannot write to ${folderOf(files)}`, cause);
  }
}

/** A record that this version can't read is never removed. */
function isOwnRecord(files: NodeFiles, name: string): boolean {
  try {
    return readRecord(files, name) !== undefined;
  } catch (error) {
    if (error instanceof KubetrustError) return false;
    throw error;
  }
}

const OBJECT_NAME = describeObject(CONFIG_MAPS, ISSUED_OBJECT);

/** The records of the ConfigMap by their names, or undefined for any other object. */
function entriesOf(object: ApiObject): Map<string, string> | undefined {
  const { namespace, name, labels } = object.metadata;
  const version = labels?.[ISSUED_LABEL];
  // Anyone who may create a ConfigMap can set the label, so the name and the namespace count too.
  const isRecord = namespace === ISSUED_OBJECT.namespace && name === ISSUED_OBJECT.name && version !== undefined;
  if (!isRecord || (object.kind ?? CONFIG_MAPS.kind) !== CONFIG_MAPS.kind) return undefined;
  if (version !== String(VERSION)) {
    throw new KubetrustError(
      `${OBJECT_NAME} has format version ${version}, and this kubetrust reads version ${VERSION}`,
      {
        fix: "use the kubetrust that wrote it, or a newer one",
        failure: "newer-format",
      },
    );
  }
  const entries = Object.entries(isMapping(object.data) ? object.data : {});
  return new Map(entries.flatMap(([key, text]) => (RECORD_NAME.test(key) ? [[key, String(text)]] : [])));
}

/**
 * What the cluster's ConfigMap records, oldest first, or undefined for any other object. It throws if a record is
 * damaged or of a newer version.
 */
export function issuedIn(object: ApiObject): Issued[] | undefined {
  const entries = entriesOf(object);
  if (!entries) return undefined;
  const records = [...entries].map(([key, text]) => {
    let record: unknown;
    try {
      record = JSON.parse(text);
    } catch {
      // `decode` reports it, without quoting the text.
    }
    return decode(record, `the key ${key} of ${OBJECT_NAME}`, "remove that key; only the inventory reads it");
  });
  return records.sort(byTime);
}

/**
 * Adds a record to the cluster's ConfigMap. The write is conditional, so another issuer's record is never lost. It
 * returns the number of unexpired certificates whose records had to make room.
 */
export async function recordInCluster(
  client: Pick<ApiClient, "get" | "create" | "replace">,
  issued: Issued,
  limit: number = MAX_OBJECT_BYTES,
): Promise<number> {
  const name = nameOf(issued.certificate);
  for (let attempt = 1; ; attempt++) {
    const stored = await client.get(CONFIG_MAPS, ISSUED_OBJECT);
    const entries = stored ? entriesOf(stored) : new Map<string, string>();
    if (!entries)
      throw new KubetrustError(`${OBJECT_NAME} lacks the label ${ISSUED_LABEL}, so it is left alone`, {
        failure: "refused",
      });
    entries.set(name, encode(issued));
    const sizes = new Map([...entries].map(([key, text]) => [key, key.length + Buffer.byteLength(text)]));
    const dropped = surplus(sizes, name, limit, issued.issuedAt);
    const earlier = valueAt(stored, "data");
    const all = Object.entries({ ...(isMapping(earlier) && earlier), [name]: entries.get(name) });
    const data = Object.fromEntries(all.filter(([key]) => !dropped.includes(key)));
    const metadata = labelled(
      stored?.metadata ?? { ...ISSUED_OBJECT, labels: { [ISSUED_LABEL]: String(VERSION) } },
      "people",
    );
    try {
      await (stored
        ? client.replace(CONFIG_MAPS, { ...stored, metadata, data })
        : client.create(CONFIG_MAPS, { metadata, data }));
      return countValid(dropped, issued.issuedAt);
    } catch (error) {
      if (!isConflict(error) || attempt === MAX_ATTEMPTS) throw error;
      await sleep(Math.random() * 25 * attempt);
    }
  }
}
