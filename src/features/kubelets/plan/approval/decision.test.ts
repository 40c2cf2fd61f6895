import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { parseSan } from "../../../../core/x509/names.ts";
import { apiHostsOf } from "./api-hosts.ts";
import { nodeClaims, nodeTerms, serviceClaims, serviceTerms } from "./claims.ts";
import { decide, MAX_ADDRESSES } from "./decision.ts";
import { Grants } from "./grants.ts";
import { AddressRange, canonicalHost, parseRanges } from "./hosts.ts";

const CREATED = "2030-01-01T00:00:00Z";
const CONTROL_PLANE = { "node-role.kubernetes.io/control-plane": "" };

const node = (name, addresses, labels = {}) => ({
  metadata: { name, labels, creationTimestamp: CREATED },
  status: { addresses: addresses.map((address) => ({ address })) },
});
const service = (name, spec = {}, status = {}) => ({ metadata: { namespace: "shop", name }, spec, status });
const CP1 = node("cp1", ["10.0.0.1"], CONTROL_PLANE);
const CP2 = node("cp2", ["10.0.0.2"], CONTROL_PLANE);

/** The decision on a request of `asker` for its name and all that it lists, as a kubelet makes it. */
function decision(asker, world = {}) {
  const { others = [CP1], services = [], config = {}, advertised = ["10.0.0.1"], served = [], policy = {} } = world;
  const { names = [asker.metadata.name], addresses = nodeClaims(asker).hosts, createdAt = Date.parse(CREATED) } = world;
  const nodes = [asker, ...others].map((each) => ({ ...each, claims: nodeClaims(each) }));
  const known = services.map((each) => ({ ...each, claims: serviceClaims(each) }));
  const text = JSON.stringify({ networking: { serviceSubnet: "10.96.0.0/12,fd00:96::/108" }, ...config });
  const clusters = [{ name: "", cluster: { server: world.server ?? "https://10.0.0.1:6443" } }];
  const api = apiHostsOf({
    kubeadmConfig: { data: { ClusterConfiguration: text } },
    clusterInfo: { data: { kubeconfig: JSON.stringify({ apiVersion: "v1", kind: "Config", clusters }) } },
    endpoints: { endpoints: [{ addresses: advertised }] },
    serviceCidrs: world.serviceCidrs ?? [],
    served: served.map(parseSan),
  });
  return decide(
    { nodeName: asker.metadata.name, names, addresses, createdAt },
    {
      node: nodes[0],
      api,
      apiServiceAddresses: ["10.96.0.1"],
      controlPlaneCount: nodes.filter(({ claims }) => claims.isControlPlane).length,
      grants: world.grants ?? new Grants(),
      nodesWith: (term) => nodes.filter((each) => nodeTerms(each).includes(term)),
      servicesWith: (term) => known.filter((each) => serviceTerms(each).includes(term)),
    },
    { ranges: parseRanges("10.0.0.0/8,fd00::/16"), reserved: [], sharedServices: [], ...policy },
  );
}

const W1 = node("w1", ["10.0.0.11"]);
const at = (...addresses) => node("w1", addresses);
const named = (name) => node(name, ["10.0.0.11"]);
const endpoint = (controlPlaneEndpoint) => ({ config: { controlPlaneEndpoint } });
const certSANs = (...hosts) => ({ config: { apiServer: { certSANs: hosts } } });
const everywhere = { policy: { ranges: parseRanges("0.0.0.0/0,::/0") } };
const alone = { others: [] };
const withCp2 = { others: [CP2], advertised: ["10.0.0.1", "10.0.0.2"] };
const external = { services: [service("ingress", { externalIPs: ["10.0.0.11"] })] };
const balanced = (ingress) => ({ services: [service("web", {}, { loadBalancer: { ingress: [ingress] } })] });
const DUAL_STACK = node("cp1", ["10.0.0.1", "fd00::1"], CONTROL_PLANE);
/** Kubespray lists every control-plane node in certSANs, and without a load balancer makes the first the endpoint. */
const kubespray = (host) => ({
  ...withCp2,
  server: `https://${host}:6443`,
  config: {
    controlPlaneEndpoint: `${host}:6443`,
    apiServer: { certSANs: ["localhost", "127.0.0.1", "cp1", "cp2", "10.0.0.1", "10.0.0.2", "fd00::1", "10.0.0.100"] },
  },
});
const unpublished = { config: { networking: {} } };
const many = Array.from({ length: MAX_ADDRESSES + 1 }, (_, index) => `10.0.1.${index}`);

const CASES = {
  Approved: [
    ["a worker with two families", at("10.0.0.11", "FD00:0::B")],
    ["a Node with no addresses yet, for its name", at()],
    ["a Node that is named by its address", node("10.0.0.11", ["10.0.0.11"]), { names: [] }],
    ["a name that another worker lists", W1, { others: [node("w2", ["w1"])] }],
    ["the only control-plane node, which is the endpoint", CP1, { ...alone, ...endpoint("10.0.0.1:6443") }],
    ["a control-plane node that certSANs lists", CP1, { ...withCp2, ...certSANs("cp1", "10.0.0.1"), served: ["cp1"] }],
    ["the first of two control-plane nodes, whose address is the endpoint", CP1, kubespray("10.0.0.1")],
    ["the same, with its name as the endpoint", CP1, kubespray("cp1")],
    ["the second of them", CP2, { ...kubespray("10.0.0.1"), others: [CP1] }],
    ["a control-plane node behind a load balancer's name", CP1, kubespray("lb.corp")],
    ["its second address in certSANs, where the endpoint is an address", DUAL_STACK, kubespray("10.0.0.100")],
    [
      "its name in certSANs, where its API server is on another network",
      node("cp1", ["10.0.5.1"], CONTROL_PLANE),
      { ...alone, ...certSANs("cp1") },
    ],
    ["a shared Service's external address", W1, { ...external, policy: { sharedServices: ["shop/ingress"] } }],
    ["a narrow range, with no Service range", W1, { ...unpublished, policy: { ranges: parseRanges("10.0.0.0/24") } }],
    ["a reserved Service range", W1, { ...unpublished, policy: { reserved: parseRanges("10.96.0.0/12") } }],
    ["as many addresses as the limit", at(...many.slice(1))],
  ],
  NotNodeName: [
    ["another node's name", W1, { names: ["w1", "cp1"] }],
    ["a name that begins with its own", W1, { names: ["w1.example.com"] }],
    ["its address as a DNS name", W1, { names: ["10.0.0.11"] }],
  ],
  Reserved: [
    ...["localhost", "kubernetes", "kubernetes.default", "db.shop.svc.corp", "10.0.0.1", "167772161", "0xa000001"].map(
      (name) => [`a Node named ${name}`, named(name), alone],
    ),
    ...["127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "169.254.1.1", "fe80::1", "224.0.0.1"].map((address) => [
      `${address}, whatever the ranges`,
      at(address),
      everywhere,
    ]),
    ["an address that the administrator keeps", W1, { policy: { reserved: parseRanges("10.0.0.8/29") } }],
    ["a name below a reserved wildcard", named("a.corp"), { policy: { reserved: ["*.corp"] } }],
  ],
  ApiEndpoint: [
    ["the endpoint's name", named("api.corp"), endpoint("API.Corp.:6443")],
    ["the endpoint's IPv6 address", at("fd00::64"), endpoint("[fd00:0::64]:6443")],
    ["the same without a port", at("fd00::64"), endpoint("fd00:0::64")],
    ["the server in cluster-info", W1, { server: "https://10.0.0.11:443" }],
    ["a name below a wildcard in certSANs", named("a.corp"), certSANs("*.corp")],
    [
      "a virtual address that a control-plane node holds",
      node("cp1", ["10.0.0.1", "10.0.0.100"], CONTROL_PLANE),
      { ...alone, ...endpoint("10.0.0.100") },
    ],
    ["one advertised address for two control-plane nodes", CP1, { others: [CP2] }],
    ["a second address in certSANs, which the endpoint's name may stand for", DUAL_STACK, kubespray("lb.corp")],
    [
      "a virtual address in certSANs, listed in place of its own",
      node("cp1", ["10.0.0.100"], CONTROL_PLANE),
      kubespray("10.0.0.1"),
    ],
    ...[["10.0.0.100"], ["10.0.0.2", "10.0.0.100"]].map((addresses) => [
      `an endpoint that another API server advertises, for a control-plane node that lists ${addresses}`,
      node("cp2", addresses, CONTROL_PLANE),
      { ...kubespray("10.0.0.100"), others: [CP1], advertised: ["10.0.0.100", "10.0.0.2"] },
    ]),
    ["a worker that lists the first control-plane node's address", at("10.0.0.1"), kubespray("10.0.0.1")],
  ],
  NotControlPlane: [
    ["an API server's address, with no Node", at("10.0.0.2"), { advertised: ["10.0.0.1", "10.0.0.2"] }],
    ["a name in the API server's certificate", named("old-api"), { served: ["old-api"] }],
    ["a name that a control-plane node lists", W1, { others: [node("cp1", ["W1."], CONTROL_PLANE)] }],
    [
      "a label that a kubelet can set",
      node("w1", ["10.0.0.2"], { "node.kubernetes.io/control-plane": "", "kubernetes.io/role": "master" }),
      { advertised: ["10.0.0.2"] },
    ],
  ],
  ServiceConflict: [
    ["a free address in the Service range", at("10.96.7.7")],
    ["the same in IPv6", at("fd00:96::7")],
    ["an added ServiceCIDR", at("10.200.0.1"), { serviceCidrs: [{ spec: { cidrs: ["10.200.0.0/16"] } }] }],
    ["an external address", W1, external],
    ["a load balancer's address", W1, balanced({ ip: "10.0.0.11" })],
    ["a load balancer's name", W1, balanced({ hostname: "w1" })],
    ["a Service's short name", named("db"), { services: [service("db")] }],
    ["the name with its namespace", named("db.shop"), { services: [service("db")] }],
    ["a pod of a headless Service", named("db-0.db.shop"), { services: [service("db", { clusterIP: "None" })] }],
    [
      "the cluster address of a shared Service",
      W1,
      { services: [service("db", { clusterIP: "10.0.0.11" })], policy: { sharedServices: ["shop/db"] } },
    ],
  ],
  OutsideRanges: [
    ["one address of two", at("10.0.0.11", "203.0.113.5")],
    ["IPv4 under an IPv6 range", W1, { policy: { ranges: parseRanges("::/0") } }],
  ],
  AddressClaimed: [
    ...["10.0.0.11", "::ffff:10.0.0.11", "::FFFF:a00:b", "010.000.0.011"].map((spelling) => [
      `another Node lists ${spelling}`,
      W1,
      { others: [node("w2", [spelling])] },
    ]),
    ["another Node is named by it", W1, { others: [node("10.0.0.11", [])] }],
    ["one control-plane node lists another's", node("cp1", ["10.0.0.2"], CONTROL_PLANE), withCp2],
  ],
  AddressNotListed: [["a Node that has written no addresses", at(), { addresses: ["10.0.0.11"] }]],
  TooManyAddresses: [["one past the limit", at(...many)]],
  OlderThanNode: [["a request from an hour before the Node", W1, { createdAt: Date.parse(CREATED) - 3_600_000 }]],
  Unchecked: [["a wide range, with no Service range", W1, unpublished]],
};

for (const [reason, cases] of Object.entries(CASES)) {
  for (const [situation, asker, world] of cases) {
    test(`${reason}: ${situation}`, () => {
      const found = decision(asker, world);
      const verdict = reason === "Approved" ? "approved" : "pending";
      assert.deepEqual([found.verdict, found.reason], [verdict, reason], found.message);
    });
  }
}

test("a node can't collect addresses by listing them in turn", () => {
  const grants = new Grants();
  for (const address of many.slice(1)) grants.set(address, { node: "w1", addresses: [address] });
  assert.equal(decision(at(many[0]), { grants }).reason, "TooManyAddresses");
  assert.equal(decision(at(many[1]), { grants }).reason, "Approved");
  grants.set(many[1], undefined);
  assert.equal(decision(at(many[0]), { grants }).reason, "Approved");
});

test("an address that another node has had is approved with a warning", () => {
  const grants = new Grants();
  grants.set("uid", { node: "w2", addresses: ["10.0.0.11"] });
  const { verdict, reason, message } = decision(W1, { grants });
  assert.deepEqual([verdict, reason], ["approved", "AddressReused"]);
  assert.match(message, /Node w2 was also approved for 10.0.0.11/);
});

test("every spelling of an IPv4 address is that address, and a range holds exactly its own", () => {
  const bytes = fc.array(fc.nat(255), { minLength: 4, maxLength: 4 });
  const property = fc.property(bytes, bytes, fc.nat(32), (address, network, prefix) => {
    const plain = address.join(".");
    const hex = Buffer.from(address).toString("hex");
    const padded = address.map((each) => String(each).padStart(3, "0")).join(".");
    for (const each of [padded, `::ffff:${plain}`, `0:0:0:0:0:FFFF:${hex.slice(0, 4)}:${hex.slice(4)}`]) {
      assert.equal(canonicalHost(each), plain);
    }
    const top = (each) => Math.floor(Buffer.from(each).readUInt32BE() / 2 ** (32 - prefix));
    assert.equal(new AddressRange(`${network.join(".")}/${prefix}`).has(plain), top(address) === top(network));
  });
  fc.assert(property, { seed: 17, numRuns: 300 });
});
