// Keeps a flood on the recovery port from growing memory, or from shutting out workers at other addresses.

import { SECOND } from "../../../core/base/duration.ts";

/** No table holds more entries than this, which is above the most nodes that Kubernetes supports. */
const MAX_ENTRIES = 8192;
export const MAX_CONNECTIONS = 256;
const PER_ADDRESS_A_SECOND = 20;
const STRANGERS_A_SECOND = 100;

/** Adds an entry as the newest, and forgets the oldest if the table is full. */
function remember<T>(table: Map<string, T>, key: string, value: T): void {
  table.delete(key);
  table.set(key, value);
  if (table.size > MAX_ENTRIES) table.delete(table.keys().next().value ?? key);
}

/** Allows each key a number of uses in a period. */
export class Allowance {
  readonly #uses: number;
  readonly #period: number;
  readonly #used = new Map<string, { readonly since: number; count: number }>();

  constructor(uses: number, period: number) {
    this.#uses = uses;
    this.#period = period;
  }

  /** `now` is on the monotonic clock. */
  take(key: string, now: number = performance.now()): boolean {
    const entry = this.#used.get(key);
    if (entry && now - entry.since < this.#period) return ++entry.count <= this.#uses;
    remember(this.#used, key, { since: now, count: 1 });
    return true;
  }
}

export interface Connection {
  readonly address: string;
  destroy(): void;
}

/** Decides which connections get a handshake. */
export class Admission {
  readonly #perAddress = new Allowance(PER_ADDRESS_A_SECOND, SECOND);
  readonly #strangers = new Allowance(STRANGERS_A_SECOND, SECOND);
  /** The addresses from which a kubelet's key has signed. They do not compete with strangers. */
  readonly #known = new Map<string, true>();
  /** The connections whose sender is not known yet, oldest first. The service limits the others. */
  readonly #waiting = new Set<Connection>();

  admit(connection: Connection, now: number = performance.now()): boolean {
    const { address } = connection;
    if (!this.#perAddress.take(address, now)) return false;
    if (!this.#known.has(address) && !this.#strangers.take("", now)) return false;
    if (this.#waiting.size >= MAX_CONNECTIONS) this.#evict();
    this.#waiting.add(connection);
    return true;
  }

  vouch(connection: Connection): void {
    remember(this.#known, connection.address, true);
    this.release(connection);
  }

  release(connection: Connection): void {
    this.#waiting.delete(connection);
  }

  /** Closes the oldest connection of the address that has the most, so that silent connections keep nobody out. */
  #evict(): void {
    const counts = new Map<string, number>();
    for (const { address } of this.#waiting) counts.set(address, (counts.get(address) ?? 0) + 1);
    const most = Math.max(...counts.values());
    const oldest = [...this.#waiting].find(({ address }) => counts.get(address) === most);
    if (!oldest) return;
    this.release(oldest);
    oldest.destroy();
  }
}
