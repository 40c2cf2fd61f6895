// Turns a plan's materials into the content of files.

import { InputError } from "../../core/base/errors.ts";
import { editKubeconfig, type KubeconfigChange, type PemFieldName } from "../../core/kubeconfig/write.ts";
import type { Credential, Location, Material } from "../../core/trust/model.ts";
import type { FileWrite, Write } from "../../core/trust/plan.ts";
import { formatCertificates } from "../../core/x509/certificate.ts";
import { formatPrivateKey, formatPublicKey } from "../../core/x509/key.ts";
import type { NodeGraph } from "../layouts/layout.ts";

const [PUBLIC, PRIVATE] = [0o644, 0o600];

/** Either a whole file, or one field of a kubeconfig. */
type Piece = { readonly path: string; readonly group: string } & (
  | { readonly content: string; readonly mode: number }
  | { readonly change: KubeconfigChange }
);

/** The writes that carry out a step. Content that the step gives for a whole file overrides the materials in it. */
export function fileWrites(node: NodeGraph, { materials, files: whole = [] }: Write): FileWrite[] {
  const { files } = node;
  const given = whole.map(
    (file): FileWrite => ("certificates" in file ? { path: file.path, content: file.format(file.certificates) } : file),
  );
  const fixed = new Map(given.map((write) => [files.realPath(write.path), write]));
  const writes = new Map<string, FileWrite>();
  const edits = new Map<string, { group: string; changes: KubeconfigChange[] }>();
  // A CA's file is also a bundle, and the bundle says what else is in it.
  const ordered = [...materials].sort((a, b) => Number(a.kind === "bundle") - Number(b.kind === "bundle"));
  for (const piece of ordered.flatMap((material) => piecesOf(material, node.materials.get(material.name)))) {
    const [path, group] = [files.realPath(piece.path), files.realPath(piece.group)];
    if (fixed.has(path)) continue;
    if ("content" in piece) writes.set(path, { ...piece, path, group });
    else edits.set(path, { group, changes: [...(edits.get(path)?.changes ?? []), piece.change] });
  }
  for (const [path, { group, changes }] of edits) {
    const text = files.readText(path);
    if (text === undefined) throw new InputError(`${path} does not exist`);
    writes.set(path, { path, group, content: editKubeconfig(text, path, changes) });
  }
  return [...writes.values(), ...fixed.values()];
}

function piecesOf(material: Material, old: Material | undefined): Piece[] {
  const group = material.location.path;
  const piece = ({ path, entry }: Location, field: PemFieldName, pem: string, mode: number): Piece =>
    entry === undefined ? { path, group, content: pem, mode } : { path, group, change: { entry, field, pem } };

  if (material.kind === "bundle") {
    return [piece(material.location, "certificate-authority", formatCertificates(material.certificates), PUBLIC)];
  }
  if (material.kind === "token-keys") {
    const isPrivate = material.keys.some((key) => key.type === "private");
    const content = material.keys.map((key) => (key.type === "private" ? formatPrivateKey(key) : formatPublicKey(key)));
    return [{ path: group, group, content: content.join(""), mode: isPrivate ? PRIVATE : PUBLIC }];
  }
  if (material.kind === "credential" && old?.kind === "credential" && isMovedOut(old, group)) {
    return pointTo(material, old);
  }
  const { location, keyLocation, key } = material;
  const certificates = formatCertificates([material.certificate, ...material.chain]);
  if (location.entry === undefined && location.path === keyLocation.path) {
    if (!key) throw new InputError(`cannot write ${group} without its key`);
    return [piece(location, "client-certificate", certificates + formatPrivateKey(key), PRIVATE)];
  }
  const oldKey = old && "key" in old ? old.key : undefined;
  const isNewKey = key && !(oldKey?.asymmetricKeyType === key.asymmetricKeyType && oldKey?.equals(key));
  return [
    ...(isNewKey ? [piece(keyLocation, "client-key", formatPrivateKey(key), PRIVATE)] : []),
    piece(location, "client-certificate", certificates, PUBLIC),
  ];
}

/** Whether a credential that a kubeconfig embeds is to be kept in the file at `path` instead. */
function isMovedOut({ location }: Credential, path: string): boolean {
  return location.entry !== undefined && location.path !== path;
}

/** Makes a kubeconfig refer to a credential's files, instead of embedding the credential. */
function pointTo(credential: Credential, { location: { path, entry = "" } }: Credential): Piece[] {
  return [
    { path, group: path, change: { entry, field: "client-certificate", path: credential.location.path } },
    { path, group: path, change: { entry, field: "client-key", path: credential.keyLocation.path } },
  ];
}
