// The columns of the inventory's items, for a terminal and for CSV and HTML.
import { describePlace, type Item } from "../../../features/inventory/list/items.ts";
import { type Cell, formatTable } from "../output/terminal.ts";
import { formatDate, residualCell } from "../output/times.ts";
import type { Column } from "./columns.ts";

const flagsOf = ({ flags, stale }: Item): string => [...flags, ...(stale ? ["stale"] : [])].join(" ");

export function itemColumns(now: Date): Column<Item>[] {
  const plain = (name: keyof Item, heading?: string): Column<Item> => ({
    name,
    ...(heading !== undefined && { heading }),
    text: (item): string => [item[name] ?? ""].flat().join(name === "otherCopies" ? " | " : " "),
  });
  const left = ({ notBefore, notAfter }: Item): Cell =>
    notBefore && notAfter ? residualCell(notBefore, notAfter, now) : "";
  return [
    plain("cluster", "Cluster"),
    plain("source"),
    {
      ...plain("holder", "Where"),
      detail: ({ field, entry }): string => `${field}${entry === null ? "" : ` (${entry})`}`,
    },
    ...(["node", "namespace", "name", "field", "entry"] as const).map((name) => plain(name)),
    plain("type", "Type"),
    { ...plain("subject", "Subject"), detail: ({ sans }): string => sans.join(", ") },
    plain("issuer", "Issuer"),
    plain("notBefore"),
    {
      ...plain("notAfter", "Ends"),
      detail: (item): string => [left(item)].map((cell) => (typeof cell === "string" ? cell : cell.text)).join(),
      state: ({ notAfter }): "error" | undefined =>
        notAfter !== null && new Date(notAfter) < now ? "error" : undefined,
    },
    {
      ...plain("keyType", "Key"),
      detail: ({ privateKey, signer }): string => {
        const places = [signer, privateKey].filter(Boolean).join(" and ");
        return places && `private key in ${places}`;
      },
    },
    plain("privateKey"),
    plain("renewedBy", "Renewed by"),
    {
      name: "flags",
      heading: "Flags",
      text: flagsOf,
      state: (item): "warning" | undefined => (flagsOf(item) ? "warning" : undefined),
    },
    { ...plain("copies", "Copies"), detail: ({ otherCopies }): string => otherCopies.join(" | ") },
    ...(["otherCopies", "serialNumber", "sans", "fingerprint", "keyId", "signer"] as const).map((name) => plain(name)),
  ];
}

/** One long subject must not widen every line. */
const clipped = (text: string | null): string => (text && text.length > 60 ? `${text.slice(0, 59)}…` : text || "-");

/** A CA that objects of one name trust in many namespaces, as `kube-root-ca.crt` is, takes one line. */
export function itemTable(items: readonly Item[], isFleet: boolean, now: Date): string {
  const lines = new Map<string | Item, { item: Item; others: number }>();
  for (const item of items) {
    const { cluster, source, name, field, fingerprint } = item;
    const isRepeatable = item.type === "trusted-ca" && item.namespace !== null && item.entry === null;
    const key = isRepeatable ? [cluster, source, name, field, fingerprint].join("/") : item;
    const line = lines.get(key);
    if (line) line.others++;
    else lines.set(key, { item, others: 0 });
  }
  // Copies of a CA share their dates, and formatting those is much of the work.
  const lives = new Map<string, Cell[]>();
  const life = (notBefore: string, notAfter: string): Cell[] => {
    const cells = lives.get(notBefore + notAfter) ?? [
      formatDate(notAfter),
      residualCell(notBefore, notAfter, now, "green"),
    ];
    lives.set(notBefore + notAfter, cells);
    return cells;
  };
  const rows = [...lines.values()].map(({ item, others }): Cell[] => {
    const { notBefore, notAfter } = item;
    return [
      ...(isFleet ? [item.cluster] : []),
      `${describePlace(item)}${others > 0 ? ` and ${others} alike` : ""}`,
      item.type,
      clipped(item.subject),
      clipped(item.issuer),
      ...(notBefore && notAfter ? life(notBefore, notAfter) : ["-", "-"]),
      `${item.keyType ?? "(unreadable)"}${item.signer ? ` at ${clipped(item.signer)}` : ""}`,
      item.renewedBy ?? "-",
      String(item.copies),
      flagsOf(item) ? { text: flagsOf(item), colour: "yellow" } : "-",
    ];
  });
  const header = [
    "WHERE",
    "TYPE",
    "SUBJECT",
    "ISSUER",
    "EXPIRES",
    "RESIDUAL TIME",
    "KEY",
    "RENEWED BY",
    "COPIES",
    "FLAGS",
  ];
  return formatTable([...(isFleet ? ["CLUSTER"] : []), ...header], rows);
}
