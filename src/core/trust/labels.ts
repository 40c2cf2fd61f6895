/** Every object that kubetrust makes has this label, so that one selector finds them all. docs/reference/chart.md lists its values. */
export const PART: string = "kubetrust.dev/part";

/** The chart's own objects have `chart`. */
export type Part =
  "controller" | "agent" | "renewer" | "request" | "webhook" | "bundle" | "bootstrap" | "rotation" | "people";

/** The metadata with the label, and with its other labels. */
export function labelled<T extends object>(
  metadata: T & { readonly labels?: Readonly<Record<string, string>> | undefined },
  part: Part,
): T & { readonly labels: Readonly<Record<string, string>> } {
  return { ...metadata, labels: { ...metadata.labels, [PART]: part } };
}

/** The NodeRestriction admission plugin keeps a kubelet from setting these, unlike those under node.kubernetes.io. */
export const CONTROL_PLANE_LABELS: readonly string[] = [
  "node-role.kubernetes.io/control-plane",
  "node-role.kubernetes.io/master",
];
