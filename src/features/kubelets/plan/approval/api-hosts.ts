// The names and addresses under which clients reach the API, from what the cluster says of itself.

import { listAt, parseYaml, stringAt } from "../../../../core/base/yaml.ts";
import { parseKubeconfig, parseServer } from "../../../../core/kubeconfig/read.ts";
import type { San } from "../../../../core/x509/names.ts";
import { hostsAmong } from "./claims.ts";
import { type AddressRange, parseRanges } from "./hosts.ts";

/** Each object is undefined if the cluster has none. */
export interface ApiSources {
  readonly kubeadmConfig: unknown;
  readonly clusterInfo: unknown;
  /** The EndpointSlice of the Service default/kubernetes. */
  readonly endpoints: unknown;
  readonly serviceCidrs: readonly unknown[];
  /** The SANs of the certificate that an API server presents. */
  readonly served: readonly San[];
}

export interface ApiHosts {
  /** The hosts that may stand for every API server, each with the setting that says so. */
  readonly shared: ReadonlyMap<string, string>;
  /** Those of them that nodes are told to dial: `controlPlaneEndpoint`, and the server in cluster-info. */
  readonly dialled: readonly string[];
  /** The addresses that the API servers advertise as their own. */
  readonly advertised: ReadonlySet<string>;
  readonly served: ReadonlySet<string>;
  readonly serviceRanges: readonly AddressRange[];
}

/** It throws for a document that can't be read, since that may name an endpoint. */
export function apiHostsOf({ kubeadmConfig, clusterInfo, endpoints, serviceCidrs, served }: ApiSources): ApiHosts {
  const configText: string | undefined = stringAt(kubeadmConfig, "data", "ClusterConfiguration");
  const config: unknown = configText && parseYaml(configText, "ConfigMap kube-system/kubeadm-config").value;
  const declared: string | undefined = stringAt(config, "controlPlaneEndpoint");
  const endpoint: string | undefined = declared && hostOf(declared);
  const kubeconfig: string | undefined = stringAt(clusterInfo, "data", "kubeconfig");
  const servers: string[] = kubeconfig
    ? parseKubeconfig(kubeconfig, "ConfigMap kube-public/cluster-info").clusters.flatMap(({ server }) =>
        server ? hostOf(server) : [],
      )
    : [];
  const from = (setting: string, hosts: readonly unknown[]): [string, string][] =>
    hostsAmong(hosts).map((host: string) => [host, setting]);
  const ranges: unknown[] = [
    stringAt(config, "networking", "serviceSubnet"),
    ...serviceCidrs.flatMap((each: unknown) => listAt(each, "spec", "cidrs")),
  ];
  return {
    shared: new Map([
      ...from("certSANs in kubeadm-config", listAt(config, "apiServer", "certSANs")),
      ...from("the server in cluster-info", servers),
      ...from("controlPlaneEndpoint in kubeadm-config", [endpoint]),
    ]),
    dialled: hostsAmong([endpoint, ...servers]),
    advertised: new Set(hostsAmong(listAt(endpoints, "endpoints").flatMap((each) => listAt(each, "addresses")))),
    served: new Set(hostsAmong(served.map(({ value }) => value))),
    serviceRanges: ranges.flatMap((each: unknown) => (typeof each === "string" ? parseRanges(each) : [])),
  };
}

/** kubeadm takes an IPv6 address without brackets if it has no port. */
function hostOf(server: string): string {
  return /^[\da-f:.]+$/i.test(server) && server.split(":").length > 2 ? server : parseServer(server).host;
}
