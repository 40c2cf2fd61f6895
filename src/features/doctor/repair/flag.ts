// Plans `repair flag`, which gives a static pod's trust flags the values that its distribution writes.

import { InputError } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import { find } from "../../../core/trust/model.ts";
import type { Restart } from "../../../core/trust/plan.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { flagOf, pathOnNode, type StaticPod } from "../../../system/layouts/static-pod.ts";

export const ALLOWED_NAMES = "requestheader-allowed-names";

export function allowedProxyNames(pod: StaticPod | undefined): string[] {
  return (pod?.flags.get(ALLOWED_NAMES) ?? []).flatMap((list) => list.split(",")).filter(Boolean);
}

/** The restart that sets these flags, or undefined if they have their usual values already. */
export function flagRestart(node: NodeGraph, component: string, names: readonly string[]): Restart | undefined {
  const known = node.layout.trustFlags?.(node) ?? [];
  const pod = known.find((each) => each.pod.component === component)?.pod;
  if (!pod) {
    const components = [...new Set(known.map((each) => each.pod.component))];
    throw new InputError(`"${component}" is not one of this node's static pods whose trust flags can be repaired`, {
      fix: components.length > 0 ? suggestion(component, components) : undefined,
    });
  }
  const own = known.filter((each) => each.pod === pod);
  const usualValue = (flag: string): string => {
    const proxy = find(node, "credential", node.roles.frontProxyClient)?.certificate;
    if (flag === ALLOWED_NAMES && component === "kube-apiserver" && proxy)
      return [...new Set([...allowedProxyNames(pod), detailsOf(proxy).commonName])].join(",");
    const usual = own.find((each) => each.flag === flag)?.usual;
    if (usual === undefined) {
      const flags = own.map((each) => each.flag);
      if (flag.includes("="))
        throw new InputError(`"${flag}" has a value, but this command sets only kubeadm's default`, {
          fix: "give the flag's name alone",
        });
      throw new InputError(`--${flag} is not one of the trust flags of ${component}`, { fix: suggestion(flag, flags) });
    }
    if (!node.files.exists(pathOnNode(pod, usual)))
      throw new InputError(`${usual}, kubeadm's default file for --${flag}, does not exist`, {
        fix: "kubetrust doctor",
      });
    return usual;
  };
  const changes = names
    .map((flag) => [flag, usualValue(flag)] as const)
    .filter(([flag, value]) => flagOf(pod, flag) !== value);
  if (changes.length === 0) return undefined;
  return {
    action: "restart",
    consumer: component,
    flags: Object.fromEntries(changes),
    reason: "a trust flag was wrong",
  };
}
