// Draws when each certificate expires. The scale is logarithmic, since it spans minutes to decades.
import { DAY, formatDuration, formatTime, HOUR, MINUTE, YEAR } from "../../../core/base/duration.ts";
import { authorityExpiry, effectiveExpiry } from "../../../core/issuance/lifetime.ts";
import { allOf } from "../../../core/trust/model.ts";
import type { DoctorReport } from "../examine.ts";
import { html, type Markup, shorten } from "./markup.ts";

const [WIDTH, LABEL, BARS, ROW, TOP] = [1000, 250, 590, 22, 24];
const TICKS = [10 * MINUTE, HOUR, DAY, 7 * DAY, 30 * DAY, YEAR, 10 * YEAR];

export function drawTimeline({ graph, diagnoses }: DoctorReport, now: Date): Markup {
  const rows = [
    ...allOf(graph, "credential").map((each) => ({ ...each, end: effectiveExpiry(graph, each) })),
    ...allOf(graph, "authority").map((each) => ({ ...each, name: `${each.name} (CA)`, end: authorityExpiry(each) })),
  ].sort((a, b) => a.end.getTime() - b.end.getTime());
  const longest = Math.max(10 * YEAR, ...rows.map(({ end }) => end.getTime() - now.getTime()));
  const x = (left: number): number =>
    Math.round(LABEL + (BARS * Math.log(Math.max(left / MINUTE, 1))) / Math.log(longest / MINUTE));
  const height = TOP + rows.length * ROW;

  const ticks = TICKS.map(
    (tick) =>
      html`<g class="tick"><path d="M${x(tick)} ${TOP - 4}V${height}"/><text x="${x(tick)}" y="13">${formatDuration(tick)}</text></g>`,
  );
  const bars = rows.map(({ name, location, end }, row) => {
    const [left, y] = [end.getTime() - now.getTime(), TOP + row * ROW];
    const isSoon = diagnoses.some(({ code, subject }) => code === "expires-soon" && subject === location.path);
    const state = left < 0 ? "error" : isSoon ? "warning" : "ok";
    const label =
      left < 0 ? `expired ${formatDuration(left)} ago` : `${formatDuration(left)}, ${formatTime(end).slice(0, 10)}`;
    return html`<g class="bar ${state}"><title>${location.path} expires at ${formatTime(end)}</title><text class="name" x="${LABEL - 10}" y="${y + 14}">${shorten(name, 34)}</text><rect x="${LABEL}" y="${y + 4}" width="${Math.max(x(left) - LABEL, 3)}" height="12" rx="2"/><text x="${x(left) + 9}" y="${y + 14}">${label}</text></g>`;
  });
  return html`<svg id="timeline" role="img" aria-label="Time left for each certificate" viewBox="0 0 ${WIDTH} ${height}">${ticks}${bars}</svg>`;
}
