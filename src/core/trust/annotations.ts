/** With the value "true", this annotation says that a pod rereads its CA file. kubetrust's own pods have it. */
export const RELOADS_CA = "kubetrust.dev/reloads-ca";
