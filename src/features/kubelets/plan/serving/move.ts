// Plans the move from whatever the cluster is now to its goal, so the same plan starts a move and resumes it.

import type { Notice } from "../../../../core/trust/plan.ts";
import { type AddressRange, addressOf } from "../approval/hosts.ts";
import { listed, type ServingNode } from "./nodes.ts";

export type Goal = "enable" | "disable";

export interface Survey {
  readonly nodes: readonly ServingNode[];
  /** The nodes without an agent whose kubelets presented a certificate that verifies, as one that has joined since does. */
  readonly verifiable: ReadonlySet<string>;
  /** The ranges of kubetrust's approver. It is undefined if that does not run. */
  readonly ranges: readonly AddressRange[] | undefined;
}

export interface MoveRequest {
  readonly goal: Goal;
  readonly ignored: readonly string[];
  /** Another program, or a person, approves the requests. */
  readonly otherApprover?: boolean | undefined;
}

export interface MovePlan {
  /** The nodes whose kubelets change. */
  readonly kubelets: readonly ServingNode[];
  /** The nodes whose API servers change. */
  readonly apiServers: readonly ServingNode[];
  /** Why nothing may be changed. */
  readonly obstacles: readonly Notice[];
  /** The nodes that are down and can't be changed now. The others can, but the move will not be complete. */
  readonly held: readonly Notice[];
  readonly warnings: readonly Notice[];
}

const AGENT_FIX: string = "run kubetrust agent --kubelet-serving there, or leave a node out with --ignore NODE";

function about(nodes: readonly ServingNode[], message: (names: string) => string, fix?: string): Notice[] {
  return nodes.length === 0 ? [] : [{ message: message(listed(nodes.map(({ name }) => name))), fix }];
}

function kubeletMustChange({ name, report }: ServingNode, goal: Goal, { verifiable }: Survey): boolean {
  if (goal === "disable") return report?.serverTlsBootstrap === true;
  return report ? !report.serverTlsBootstrap || report.fault !== undefined : !verifiable.has(name);
}

export function planMove(survey: Survey, request: MoveRequest): MovePlan {
  const { goal } = request;
  const isOn: boolean = goal === "enable";
  const ignored: ReadonlySet<string> = new Set(request.ignored);
  const nodes: ServingNode[] = survey.nodes.filter(({ name }) => !ignored.has(name));
  const changesKubelet = (node: ServingNode): boolean => kubeletMustChange(node, goal, survey);
  const changesServer = ({ isControlPlane, report }: ServingNode): boolean =>
    isControlPlane && (!report || report.apiServer?.verifies === !isOn);
  const changing: ServingNode[] = nodes.filter((node) => changesKubelet(node) || changesServer(node));
  const able: ServingNode[] = changing.filter(({ isReady, report }) => isReady && report);
  const kubelets: ServingNode[] = able.filter(changesKubelet);
  // An API server that is down may verify kubelets when it returns, so none of them may go back meanwhile.
  const down: ServingNode[] = changing.filter(({ isReady }) => !isReady);
  const blocking: ServingNode[] = down.filter((node) => !isOn && changesServer(node));
  const downFix: string = "run this again when they are back, delete those that are gone, or give --ignore NODE";
  const obstacles: Notice[] = [
    ...about(
      changing.filter(({ isReady, report }) => isReady && !report),
      (names) => `no agent answers on ${names}`,
      AGENT_FIX,
    ),
    ...about(
      nodes.filter(({ isControlPlane, report }) => !isControlPlane && report?.apiServer),
      (names) => `an API server is reported on ${names}, without the label node-role.kubernetes.io/control-plane`,
      "add the label, or give --ignore NODE",
    ),
    // Its process may still run, and verify kubelets.
    ...about(
      nodes.filter(({ isControlPlane, report }) => isControlPlane && report && !report.apiServer),
      (names) => `the agent finds no manifest of an API server on ${names}`,
      "run kubetrust doctor there, or give --ignore NODE",
    ),
    ...about(blocking, (names) => `the API server may still verify kubelets on ${names}, which is not Ready`, downFix),
    ...(survey.nodes.some(({ isControlPlane }) => isControlPlane)
      ? []
      : [{ message: "no Node has the label node-role.kubernetes.io/control-plane, so no API server can be changed" }]),
    ...able.flatMap(({ name, report }) => {
      const why: string | undefined = isOn ? report?.cannotEnable : report?.cannotDisable;
      return why ? [{ message: `${name}: ${why}` }] : [];
    }),
    ...(isOn && changing.length > 0 ? issuingObstacles(survey, kubelets, request) : []),
  ];
  const consequence: string = isOn ? "no API server is changed yet" : "their kubelets keep serverTLSBootstrap";
  return {
    kubelets,
    apiServers: able.filter(changesServer),
    obstacles,
    held: about(blocking.length > 0 ? [] : down, (names) => `not Ready: ${names}; ${consequence}`, downFix),
    warnings: warningsOf(survey, ignored, isOn),
  };
}

/** What would keep a kubelet from getting its certificate, now or when it joins or renews. */
function issuingObstacles(survey: Survey, kubelets: readonly ServingNode[], request: MoveRequest): Notice[] {
  const { nodes, ranges } = survey;
  const found: Notice[] = [];
  const servers = nodes.flatMap(({ isControlPlane, report }) => (isControlPlane && report?.apiServer) || []);
  if (servers.length > 0 && !servers.some(({ signs }) => signs)) {
    found.push({
      message: "nothing signs kubelets' serving requests: no controller-manager or agent has the cluster CA's key",
      fix: "give the control plane's agents --ca-key, or put the key back",
    });
  }
  if (request.otherApprover) return found;
  if (!ranges) {
    const fix: string =
      "install the chart with kubeletApprover.enabled and kubeletApprover.ranges; if something else approves, give --other-approver";
    return [...found, { message: "kubetrust's approver of kubelets' serving requests does not run", fix }];
  }
  const misnamed: string[] = kubelets.flatMap(({ name, hosts }) =>
    hosts.filter((host) => !addressOf(host) && host !== name).map((host) => `${host} of ${name}`),
  );
  if (misnamed.length > 0) {
    found.push({
      message: `the approver allows no DNS name but the Node's own, and kubelets will ask for ${listed(misnamed)}`,
      fix: "use an approver that knows these names, and give --other-approver",
    });
  }
  const outside: string[] = kubelets.flatMap(({ name, hosts }) =>
    hosts.filter((host) => addressOf(host) && !ranges.some((range) => range.has(host))).map((ip) => `${ip} of ${name}`),
  );
  if (outside.length === 0) return found;
  const message: string = `outside the approver's ranges (${ranges.map(({ text }) => text).join(", ")}): ${listed(outside)}`;
  return [...found, { message, fix: "add their networks to kubeletApprover.ranges" }];
}

function warningsOf({ nodes, verifiable }: Survey, ignored: ReadonlySet<string>, isOn: boolean): Notice[] {
  const left: ServingNode[] = nodes.filter(({ name }) => ignored.has(name));
  const effect: string = isOn
    ? "kubectl logs and exec fail for such a node until its kubelet has a certificate that verifies"
    : "an API server there that verifies kubelets will fail kubectl logs and exec";
  return [
    ...about(left, (names) => `ignoring ${names}: ${effect}`),
    ...about(
      nodes.filter(({ name }) => !isOn && verifiable.has(name) && !ignored.has(name)),
      (names) => `no agent answers on ${names}, so a kubelet with serverTLSBootstrap there still needs an approver`,
      "run kubeadm upgrade node phase kubelet-config there, and restart the kubelet",
    ),
  ];
}
