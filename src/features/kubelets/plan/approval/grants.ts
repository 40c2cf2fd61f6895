/** Counts pairs of strings, and finds the second ones by the first. */
class Pairs {
  readonly #counts: Map<string, Map<string, number>> = new Map();

  change(first: string, second: string, by: number): void {
    const counts: Map<string, number> = this.#counts.get(first) ?? new Map();
    const count: number = (counts.get(second) ?? 0) + by;
    if (count > 0) counts.set(second, count);
    else counts.delete(second);
    if (counts.size > 0) this.#counts.set(first, counts);
    else this.#counts.delete(first);
  }

  of(first: string): string[] {
    return [...(this.#counts.get(first)?.keys() ?? [])];
  }
}

interface Grant {
  readonly node: string;
  readonly addresses: readonly string[];
}

/**
 * The addresses in the approved requests that the cluster still has. A Node can drop an address and keep its
 * certificate, so Nodes alone do not tell who can serve under one.
 */
export class Grants {
  readonly #byRequest: Map<string, Grant> = new Map();
  readonly #byNode: Pairs = new Pairs();
  readonly #byAddress: Pairs = new Pairs();

  /** Records what the request with this UID grants, or with undefined, forgets it. */
  set(uid: string, grant: Grant | undefined): void {
    this.#count(this.#byRequest.get(uid), -1);
    this.#count(grant, 1);
    if (grant) this.#byRequest.set(uid, grant);
    else this.#byRequest.delete(uid);
  }

  addressesOf(node: string): string[] {
    return this.#byNode.of(node);
  }

  holdersOf(address: string): string[] {
    return this.#byAddress.of(address);
  }

  #count(grant: Grant | undefined, by: number): void {
    if (!grant) return;
    for (const address of grant.addresses) {
      this.#byNode.change(grant.node, address, by);
      this.#byAddress.change(address, grant.node, by);
    }
  }
}
