// Draws who trusts whom. Each verifier and its bundle are joined to the certificates that are presented to it.

import { describeLink, type Link } from "../../../core/trust/model.ts";
import type { DoctorReport } from "../examine.ts";
import { html, type Markup, shorten } from "./markup.ts";

const [WIDTH, BOX, ROW, TOP] = [1000, 320, 46, 26];

const verifierOf = ({ verifier, bundle }: Link): string => `${verifier}\n${bundle}`;

export function drawDiagram({ graph, diagnoses }: DoctorReport): Markup {
  // Verifiers of the same certificate are placed together, and those of servers come first.
  const order = ({ usage, credential, verifier }: Link): string =>
    `${usage === "server" ? 0 : 1} ${credential} ${verifier}`;
  const links = [...graph.links].sort((a, b) => (order(a) < order(b) ? -1 : 1));
  const left = [...new Map(links.map((link) => [verifierOf(link), link])).values()];
  const leftRow = (link: Link): number => left.findIndex((each) => verifierOf(each) === verifierOf(link));
  // Each certificate is placed at the mean height of its verifiers, which keeps most lines from crossing.
  const centre = ({ credential }: Link): number => {
    const rows = links.filter((link) => link.credential === credential).map(leftRow);
    return rows.reduce((sum, row) => sum + row, 0) / rows.length;
  };
  const right = [...new Map(links.map((link) => [link.credential, link])).values()].sort(
    (a, b) => centre(a) - centre(b),
  );
  const rows = Math.max(left.length, right.length);
  const y = (row: number, of: number): number => Math.round(TOP + (row + 0.5) * ROW * (rows / of));

  const about = (link: Link): DoctorReport["diagnoses"] => diagnoses.filter((each) => each.links?.includes(link));
  const stateOf = (some: readonly Link[]): string => {
    const severities = some.flatMap(about).map(({ severity }) => severity);
    return severities.includes("error") ? "error" : (severities[0] ?? "ok");
  };
  const edges = links.map((link) => {
    const from = y(leftRow(link), left.length);
    const to = y(
      right.findIndex(({ credential }) => credential === link.credential),
      right.length,
    );
    const state = stateOf([link]);
    const title = [describeLink(link), ...about(link).map(({ code }) => code)].join(": ");
    const mark =
      state === "ok"
        ? []
        : html`<circle cx="${BOX + 22}" cy="${from}" r="9"/><text x="${BOX + 22}" y="${from + 4}">${state === "error" ? "×" : "!"}</text>`;
    const path = `M${BOX} ${from}C${WIDTH / 2} ${from} ${WIDTH / 2} ${to} ${WIDTH - BOX} ${to}`;
    return { state, markup: html`<g class="link ${state}"><title>${title}</title><path d="${path}"/>${mark}</g>` };
  });
  const box = (x: number, at: number, state: string, name: string, detail: string): Markup =>
    html`<g class="box ${state}"><title>${name} ${detail}</title><rect x="${x + 1}" y="${at - 19}" width="${BOX - 2}" height="38" rx="6"/><text class="name" x="${x + 12}" y="${at - 3}">${shorten(name, 36)}</text><text x="${x + 12}" y="${at + 12}">${shorten(detail, 46)}</text></g>`;

  return html`<svg id="diagram" role="img" aria-label="Who trusts whom" viewBox="0 0 ${WIDTH} ${TOP + rows * ROW}">
<text class="head" x="2" y="14">VERIFIES</text><text class="head" x="${WIDTH - BOX + 2}" y="14">PRESENTS</text>
${edges.sort((a, b) => Number(a.state !== "ok") - Number(b.state !== "ok")).map(({ markup }) => markup)}
${left.map((link, row) => box(0, y(row, left.length), stateOf(links.filter((each) => leftRow(each) === row)), link.verifier, `trusts ${link.bundle}`))}
${right.map(({ presenter, credential, usage }, row) => {
  const state = stateOf(links.filter((each) => each.credential === credential));
  return box(
    WIDTH - BOX,
    y(row, right.length),
    state,
    presenter,
    `${usage === "token" ? "signs tokens with" : "presents"} ${credential}`,
  );
})}
</svg>`;
}
