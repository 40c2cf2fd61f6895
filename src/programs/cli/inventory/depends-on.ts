// Runs `inventory --depends-on CA`.
import { existsSync } from "node:fs";
import { InputError } from "../../../core/base/errors.ts";
import { count, isPemContent, looksLikeReference } from "../../../core/base/text.ts";
import { nameAnchor, shortId } from "../../../core/trust/anchors.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { findCertificates } from "../../../core/x509/formats/input.ts";
import { certificatesOf, holdingsOf } from "../../../features/inventory/graph/model.ts";
import type { Dependent } from "../../../features/inventory/list/dependents.ts";
import { unlistedIn } from "../../../features/inventory/list/items.ts";
import { namedCa, retirementOf } from "../../../features/inventory/list/retirement.ts";
import { TARGETS, TOKEN_KEY } from "../../../features/rotation/plan/targets.ts";
import { readBytes } from "../../../system/host/read-file.ts";
import { formatTable } from "../output/terminal.ts";
import type { Column } from "./columns.ts";
import { type ClusterUnchecked, type FleetFlags, inCluster, type Member, readFleet } from "./fleet.ts";
import { type InventoryFormat, printListing } from "./listing.ts";

const NAMES = TARGETS.filter((name) => name !== TOKEN_KEY);
const FORMS = `give ${NAMES.join(", ")}, at least 8 digits of a key id or fingerprint, a file, secret:NS/NAME or configmap:NS/NAME`;

/** Returns how to find the CA in the clusters. What can be refused without them is refused now. */
function parseCa(typed: string): (member: Member, fleet: readonly Member[]) => Certificate | undefined {
  if (NAMES.includes(typed))
    return ({ graph, local }): Certificate | undefined => namedCa(graph, typed, local?.rotation);
  if (isPemContent(typed)) throw new InputError("--depends-on takes the name of a file, not its content");
  const digits = typed
    .replace(/^sha256:/i, "")
    .replaceAll(":", "")
    .toLowerCase();
  const [, kind = "", namespace, name, field] = /^(\w+):([^/:]+)\/([^/:]+)(?::(.+))?$/.exec(typed) ?? [];
  if (existsSync(typed)) {
    const ca = onlyCa(findCertificates(readBytes(typed), typed).certificates, typed);
    return (): Certificate => ca;
  }
  const isReference = looksLikeReference(typed) && name !== undefined;
  if (!isReference && !/^[0-9a-f]{8,64}$/.test(digits))
    throw new InputError(`"${typed.slice(0, 80)}" is not a CA or a file`, { fix: FORMS });
  const source = /^secret/i.test(kind) ? "secret" : "configmap";
  let found: Certificate | undefined;
  return (_, fleet): Certificate => {
    const holdings = found ? [] : fleet.flatMap(({ graph }) => [...holdingsOf(graph)]);
    const inObject = holdings.filter(
      ({ origin: { holder, field: key } }) =>
        holder.source === source && holder.namespace === namespace && holder.name === name && key === (field ?? key),
    );
    // A Secret that signs may also hold the CAs above its own.
    const signers = inObject.flatMap(({ material }) => (material.kind === "authority" ? [material.certificate] : []));
    const all = (isReference ? inObject : holdings).flatMap(({ material }) => certificatesOf(material));
    const matching = isReference
      ? all
      : all.filter(({ keyId, fingerprint }) => keyId.startsWith(digits) || fingerprint.startsWith(digits));
    found ??= onlyCa(isReference && signers.length > 0 ? signers : matching, typed);
    return found;
  };
}

function onlyCa(certificates: readonly Certificate[], typed: string): Certificate {
  const cas = [...new Map(certificates.filter(({ isCA }) => isCA).map((each) => [each.keyId, each])).values()];
  const [ca, another] = cas;
  if (!ca) throw new InputError(`no CA was found for ${typed}`, { fix: FORMS });
  if (!another) return ca;
  const shown = cas.slice(0, 5).map((certificate) => nameAnchor({ keyId: certificate.keyId, certificate }));
  throw new InputError(`${typed} matches ${cas.length} CAs`, { fix: `give the key id of one: ${shown.join(", ")}` });
}

const COLUMNS: readonly Column<Dependent>[] = [
  { name: "cluster", heading: "Cluster", text: ({ cluster }): string => cluster },
  { name: "kind", heading: "Kind", text: ({ kind }): string => kind },
  { name: "place", heading: "Where", text: ({ place }): string => place },
  {
    name: "followsRotation",
    heading: "Follows rotate-ca",
    text: (each): string => (each.followsRotation ? "yes" : "no"),
  },
  { name: "renewedBy", heading: "Renewed by", text: ({ renewedBy }): string => renewedBy ?? "" },
  { name: "reason", heading: "Why", text: ({ reason }): string => reason },
];

export async function runDependsOn(typed: string, flags: FleetFlags, format: InventoryFormat): Promise<void> {
  const findCa = parseCa(typed);
  const fleet = await readFleet(flags);
  const now = new Date();
  const authorities: { cluster: string; subject: string; keyId: string }[] = [];
  const [lists, unchecked]: [Dependent[][], ClusterUnchecked[][]] = [[], []];
  for (const member of fleet) {
    const { graph, access, local } = member;
    const ca = findCa(member, fleet);
    const reason = "its certificate was not found; run this on a control-plane node, or give the CA's file";
    unchecked.push(inCluster(graph, [...unlistedIn(graph), ...(ca ? [] : [{ subject: typed, reason }])]));
    if (!ca) continue;
    authorities.push({ cluster: graph.cluster, subject: ca.subject, keyId: ca.keyId });
    const found = await retirementOf(graph, {
      ca,
      state: local?.rotation,
      client: access?.client,
      ownNamespace: access?.namespace,
      now,
    });
    lists.push(found.dependents);
    unchecked.push(inCluster(graph, found.unchecked));
  }
  if (authorities.length === 0)
    throw new InputError(`the certificate of ${typed} was not found`, {
      fix: "run this on a control-plane node, or give the CA's file",
    });
  const [dependents, isFleet] = [lists.flat(), fleet.length > 1];
  const names = [...new Set(authorities.map(({ subject, keyId }) => `"${subject}" (key id ${shortId(keyId)})`))].join(
    ", ",
  );
  const manual = dependents.filter(({ followsRotation }) => !followsRotation).length;
  const columns = COLUMNS.filter(({ name }) => isFleet || name !== "cluster");
  await printListing(format, {
    kind: "Dependents",
    title: `What depends on ${names}`,
    summary: `${count(dependents.length, "dependent")} of ${names}; rotate-ca ${manual > 0 ? `does not update ${manual}` : "updates all"} of them.`,
    now,
    fields: { authorities },
    rowsName: "dependents",
    rows: dependents,
    columns: COLUMNS,
    table: () =>
      formatTable(
        columns.map(({ heading = "" }) => heading.toUpperCase()),
        dependents.map((row) => columns.map((column) => column.text(row) || "-")),
      ),
    unchecked: unchecked.flat(),
    isFleet,
  });
}
