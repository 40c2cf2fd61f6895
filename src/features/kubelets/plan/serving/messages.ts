// What `kubetrust kubelet-serving` and the nodes' agents tell each other.
//
// The current order is in a ConfigMap that nodes can only read. An annotation on a Node wakes its agent, and has no
// authority, since network plugins and others may annotate Nodes. The agent answers in a second annotation.

import { KubetrustError } from "../../../../core/base/errors.ts";
import { listAt, stringAt, valueAt } from "../../../../core/base/yaml.ts";

export const ORDERS = { namespace: "kube-system", name: "kubetrust-kubelet-serving" } as const;
export const ORDER_ANNOTATION: string = "kubetrust.dev/kubelet-serving-order";
export const REPORT_ANNOTATION: string = "kubetrust.dev/kubelet-serving-report";
export const VERIFY_FLAG: string = "kubelet-certificate-authority";

const ACTIONS = ["report", "request", "bootstrap-on", "bootstrap-off", "verify-on", "verify-off"] as const;
export type Action = (typeof ACTIONS)[number];

export interface Order {
  readonly version: 1;
  /** The run of the command that gave it. */
  readonly run: string;
  readonly id: string;
  readonly action: Action;
  readonly nodes: readonly string[];
  /** The nodes whose kubelets an API server need not be able to verify. */
  readonly ignored: readonly string[];
  /** By the API server's clock. A node that was off must not carry out an old order when it returns. */
  readonly expires: string;
}

export interface Answer {
  readonly order: string;
  readonly state: "working" | "done" | "failed";
  readonly message?: string | undefined;
}

export interface ApiServerReport {
  /** Whether it verifies kubelets. */
  readonly verifies: boolean;
  /** The value that the flag has, or would get. */
  readonly caFile: string;
  /** The types of a Node's addresses, in the order in which it tries them. */
  readonly addressTypes: readonly string[];
  /** Whether this node's controller-manager or agent signs kubelets' serving requests. */
  readonly signs: boolean;
}

export interface Report {
  readonly version: 1;
  readonly serverTlsBootstrap: boolean;
  /** Why the certificate that the kubelet presented in a handshake does not verify for each of its Node's addresses. */
  readonly fault?: string | undefined;
  /** Why the agent could not turn `serverTLSBootstrap` on, or off. */
  readonly cannotEnable?: string | undefined;
  readonly cannotDisable?: string | undefined;
  readonly apiServer?: ApiServerReport | undefined;
  readonly answer?: Answer | undefined;
}

function jsonIn(text: string | undefined): unknown {
  try {
    return JSON.parse(text ?? "");
  } catch {
    return undefined;
  }
}

function stringsAt(value: unknown, field: string): string[] {
  return listAt(value, field).filter((each: unknown): each is string => typeof each === "string");
}

export function parseOrder(text: string | undefined): Order | undefined {
  const order: unknown = jsonIn(text);
  if (order === undefined) return undefined;
  const action: Action | undefined = ACTIONS.find((each: Action) => each === valueAt(order, "action"));
  if (valueAt(order, "version") !== 1 || !action) {
    throw new KubetrustError(
      `the instructions in ConfigMap ${ORDERS.namespace}/${ORDERS.name} are from a newer kubetrust`,
      {
        fix: "use the same release for the command and the agents",
        failure: "newer-format",
      },
    );
  }
  const [run = "", id = "", expires = ""] = ["run", "id", "expires"].map((field: string) => stringAt(order, field));
  return {
    version: 1,
    run,
    id,
    action,
    expires,
    nodes: stringsAt(order, "nodes"),
    ignored: stringsAt(order, "ignored"),
  };
}

/** A node writes its own report, so one that is damaged or has another version counts as none. */
export function parseReport(text: string | undefined): Report | undefined {
  const report: unknown = jsonIn(text);
  if (valueAt(report, "version") !== 1) return undefined;
  const server: unknown = valueAt(report, "apiServer");
  const caFile: string | undefined = stringAt(server, "caFile");
  const order: string | undefined = stringAt(report, "answer", "order");
  const state: unknown = valueAt(report, "answer", "state");
  return {
    version: 1,
    serverTlsBootstrap: valueAt(report, "serverTlsBootstrap") === true,
    fault: stringAt(report, "fault"),
    cannotEnable: stringAt(report, "cannotEnable"),
    cannotDisable: stringAt(report, "cannotDisable"),
    apiServer: caFile
      ? {
          caFile,
          verifies: valueAt(server, "verifies") === true,
          addressTypes: stringsAt(server, "addressTypes"),
          signs: valueAt(server, "signs") === true,
        }
      : undefined,
    answer:
      order && (state === "working" || state === "done" || state === "failed")
        ? { order, state, message: stringAt(report, "answer", "message") }
        : undefined,
  };
}
