// A machine's part in replacing the CA of an external etcd, as a member or as a client.

import { KubetrustError } from "../../../core/base/errors.ts";
import { allOf } from "../../../core/trust/model.ts";
import { hasEtcdMember, hasExternalEtcd } from "../../../system/layouts/etcd-unit.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { etcdClient } from "../../../system/layouts/servers.ts";
import type { Rotation, Succession } from "../plan/model.ts";
import { ETCD_CA } from "../plan/targets.ts";

/** The rotation's entry for etcd's CA, if it has one and that etcd is external. */
export function externalEtcdCa(node: NodeGraph, { authorities }: Rotation): Succession | undefined {
  return hasExternalEtcd(node) ? authorities.find(({ name }) => name === ETCD_CA) : undefined;
}

/** Whether the machine is a member or a client. A worker may have only a copy of the CA, and then signs nothing. */
export function usesEtcd(node: NodeGraph): boolean {
  return signsFrom(node, ETCD_CA) || allOf(node, "credential").some(({ authority }) => authority === ETCD_CA);
}

/** Whether the machine signs its own certificates from this CA in a rotation. A worker asks the CSR API. */
export function signsFrom(node: NodeGraph, authority: string): boolean {
  return node.apiServer !== undefined || (authority === ETCD_CA && hasEtcdMember(node));
}

/** Throws if a member under systemd is set up in a way that a rotation could not restart or check. */
export function requireRotatableMember(node: NodeGraph): void {
  const { etcdUnit: unit } = node;
  if (!unit) return;
  const refusal = (cause: string, fix: string): KubetrustError =>
    new KubetrustError(`cannot rotate ${ETCD_CA}: ${cause}`, { fix, failure: "unsupported-layout" });
  const extend = `to keep the CA with a later expiry: kubetrust rotate-ca ${ETCD_CA} --extend`;
  if (unit.others.length > 0)
    throw refusal(`this host also runs ${unit.others.join(", ")}, and kubetrust restarts only one member`, extend);
  if (!unit.flags.has("trusted-ca-file") || !unit.flags.has("cert-file"))
    throw refusal("etcd does not ask its clients for a certificate, so no handshake shows which CAs it trusts", extend);
  if (!etcdClient(node)) {
    const fix = "name a client's pair with ETCDCTL_CERT and ETCDCTL_KEY in the environment of etcd's unit";
    throw refusal("this host has no client certificate with which to check etcd's members", fix);
  }
}
