// What a machine's API server presents to its clients, whatever the layout.
import type { NamedCertificate } from "../../core/trust/sni.ts";
import { selectNamed } from "../../core/trust/sni.ts";

export interface NamedCredential extends NamedCertificate {
  /** The credential's name in the graph. */
  readonly credential: string;
}

/** What clients on the node need to know about its API server. The strings are names of materials. */
export interface ApiServer {
  readonly serving: string;
  readonly named: readonly NamedCredential[];
  readonly clientCa: string | undefined;
  readonly kubeletClient: string | undefined;
}

/** The credential that the API server presents to a client that dials `host`. */
export function servingCredential(apiServer: ApiServer, host: string): string {
  return selectNamed(apiServer.named, host)?.credential ?? apiServer.serving;
}
