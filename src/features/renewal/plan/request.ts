// The renewal that a policy asks for at one moment.

import { HOUR, later } from "../../../core/base/duration.ts";
import type { Policy } from "../../../core/issuance/policy.ts";
import { intervalEnd, lifetimeOf } from "../../../core/issuance/policy.ts";
import type { TrustGraph } from "../../../core/trust/model.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import type { RenewalRequest } from "./model.ts";

export const OVERLONG = "it lasts longer than its lifetime here";

/** `shorten` also replaces what outlasts its lifetime, as after `kubeadm certs renew` or a clock set back. */
export function requestFor(graph: TrustGraph, policy: Policy, now: Date, shorten: boolean): RenewalRequest {
  const { keepKey = false } = policy;
  const etcd = graph.consumers.find(({ name }) => name === "etcd")?.reloads;
  return {
    now,
    ifDue: true,
    validity: (credential) => lifetimeOf(graph, policy, credential),
    // These are reread for each connection, which would fail between the two renames of a key and its certificate.
    keepKey: ({ name }) => keepKey || hasRole(graph, name, "etcdClient") || (etcd?.has(name) ?? false),
    alsoDue(credential): string | undefined {
      const end = intervalEnd(graph, policy, credential);
      if (end && now >= end) return "its interval has passed";
      const lifetime = lifetimeOf(graph, policy, credential);
      const limit = later(now, lifetime + Math.min(lifetime / 10, HOUR));
      return shorten && credential.certificate.notAfter > limit ? OVERLONG : undefined;
    },
  };
}
