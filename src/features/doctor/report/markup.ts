import { printable } from "../../../core/base/text.ts";

/** HTML that is known to be safe. Any other value that reaches a page is escaped as text. */
export class Markup {
  readonly source: string;

  constructor(source: string) {
    this.source = source;
  }
}

type Value = string | number | Markup | readonly Markup[];

function render(value: Value): string {
  if (value instanceof Markup) return value.source;
  if (typeof value === "object") return value.map(render).join("");
  return printable(String(value)).replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
}

/** A template whose values are escaped. */
export function html(parts: TemplateStringsArray, ...values: readonly Value[]): Markup {
  return new Markup(String.raw({ raw: parts }, ...values.map(render)));
}

/** Keeps the end of a text, since that is where similar paths differ. */
export function shorten(text: string, length: number): string {
  return text.length > length ? `…${text.slice(1 - length)}` : text;
}
