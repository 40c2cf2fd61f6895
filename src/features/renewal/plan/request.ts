// Builds the renewal request that a policy calls for at a given time.

import { outlasts } from "../../../core/issuance/convergence.ts";
import type { Policy } from "../../../core/issuance/policy.ts";
import { intervalEnd, lifetimeOf } from "../../../core/issuance/policy.ts";
import type { TrustGraph } from "../../../core/trust/model.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import type { RenewalRequest } from "./model.ts";

export const OVERLONG = "its lifetime is longer than the configured one";

/**
 * `shorten` also replaces certificates that outlast the policy's lifetime, as after `kubeadm certs renew` or after the
 * clock has been set back.
 */
export function requestFor(graph: TrustGraph, policy: Policy, now: Date, shorten: boolean): RenewalRequest {
  const { keepKey = false } = policy;
  const etcd = graph.consumers.find(({ name }) => name === "etcd")?.reloads;
  return {
    now,
    ifDue: true,
    validity: (credential) => lifetimeOf(graph, policy, credential),
    // etcd's key pairs and that of its client are reread for each connection. With a new key, a connection would fail
    // between the renames of the key and of its certificate.
    keepKey: ({ name }) => keepKey || hasRole(graph, name, "etcdClient") || (etcd?.has(name) ?? false),
    alsoDue(credential): string | undefined {
      const end = intervalEnd(graph, policy, credential);
      if (end && now >= end) return "its renewal interval has passed";
      const isOverlong = outlasts(credential.certificate, lifetimeOf(graph, policy, credential), now);
      return shorten && isOverlong ? OVERLONG : undefined;
    },
  };
}
