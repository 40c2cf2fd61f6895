// cloud-init runs Jinja over the text of a config before any YAML reader sees it. So a Jinja tag need not be
// valid YAML, and must be written out byte for byte, without YAML's escapes.
import { Scalar } from "yaml";

const TAG = /\{\{(?:(?!\{\{).)*?\}\}|\{%(?:(?!\{%).)*?%\}/g;

export function hasJinja(text: string): boolean {
  return text.search(TAG) >= 0;
}

/** Replaces pieces of text with placeholders that YAML leaves unchanged, and restores them later. */
export class Masks {
  readonly #pieces: string[] = [];
  readonly #prefix = `masked${Math.random().toString(36).slice(2)}x`;
  readonly #pattern = new RegExp(`${this.#prefix}(\\d+)x`, "g");

  mask(piece: string): string {
    return `${this.#prefix}${this.#pieces.push(piece) - 1}x`;
  }

  /** Masks every tag, except one with YAML's own escapes for quotes, which the YAML reader must undo. */
  maskJinja(text: string): string {
    return text.replace(TAG, (tag) => (/\\"|''[\w']/.test(tag) ? tag : this.mask(tag)));
  }

  unmask(text: string): string {
    return text.replace(this.#pattern, (_, index: string) => this.#pieces[Number(index)] ?? "");
  }
}

/** Returns `text` as a YAML scalar, in the first style that needs no escapes. */
export function withoutEscapes(text: string): Scalar<string> {
  const scalar = new Scalar(text);
  if (!/["\\\n]/.test(text)) scalar.type = "QUOTE_DOUBLE";
  else scalar.type = /['\n]/.test(text) ? "BLOCK_LITERAL" : "QUOTE_SINGLE";
  return scalar;
}
