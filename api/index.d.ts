declare interface ErrorDetails {
    /** What the user can do about it. */
    readonly fix?: string | undefined;
    readonly cause?: unknown;
    /** The code that scripts see. By default it is that of the cause. */
    readonly failure?: FailureCode | undefined;
}

declare const FAILURE_CODES: readonly ["usage", "bad-input", "not-confirmed", "no-node", "no-cluster", "locked", "permission-denied", "write-failed", "damaged", "newer-format", "changed-meanwhile", "api-unreachable", "api-denied", "api-error", "signer-unavailable", "request-denied", "timeout", "ca-unusable", "clock-wrong", "would-break-trust", "unsupported-layout", "refused", "restart-pending", "restart-failed", "rolled-back", "rotation-in-progress", "no-rotation", "waiting", "needs-action", "findings", "differences", "unrecognised", "incomplete", "interrupted", "failed", "unexpected"];

declare type FailureCode = (typeof FAILURE_CODES)[number];

/**
 * Keeps a webhook's CA, serving certificate and caBundles current, in every replica that calls it. Resolves with the
 * first certificate. If none comes in time, it stops, and rejects with a `KubetrustError` that gives the cause.
 */
export declare function keepWebhookCertificate(options: WebhookCertificateOptions): Promise<WebhookCertificate>;

/** A failure whose message is written for the user: it says what, where and why, and holds no secret. */
export declare class KubetrustError extends Error {
    readonly name: string;
    readonly code: "failed" | "bad-input";
    readonly fix: string | undefined;
    /** A finer code than `code`, where the cause has one. */
    readonly failure: FailureCode | undefined;
    constructor(message: string, details?: ErrorDetails);
}

/**
 * Merges a user's Canonical Kubernetes bootstrap config over the generated one. Maps merge deeply and the user wins;
 * `extra-sans` is a union, and other lists are replaced.
 * @throws KubetrustError for a wrong type, or for a certificate and a key that do not belong together.
 */
export declare function mergeBootstrapConfig({ generated, user, names }: MergeInput): MergeResult;

/** The two sides of a merge, as YAML or JSON text. */
export declare interface MergeInput {
    /** The config that the provider generates. */
    readonly generated: string;
    /** The user's config, or a manifest with a CK8sControlPlane that holds it. */
    readonly user: string;
    /** What messages call the two texts, such as their file names. */
    readonly names?: {
        readonly generated?: string;
        readonly user?: string;
    };
}

export declare interface MergeResult {
    /** The merged config. It holds the private keys of its inputs. */
    readonly yaml: string;
    readonly warnings: readonly string[];
    readonly origins: readonly ValueOrigin[];
}

/** In PEM, as `https.createServer` and `server.setSecureContext` take them. */
export declare interface ServingKeyPair {
    readonly cert: string;
    readonly key: string;
}

/** Where one value of a merged config came from. */
export declare interface ValueOrigin {
    /** The keys that lead to the value. Each name in `extra-sans` has an origin of its own. */
    readonly path: readonly string[];
    /** For display: keys, and whatever else may be secret, are redacted. */
    readonly value: string;
    readonly from: "generated" | "user";
    /** Such as `user.yaml, line 4`. */
    readonly location: string;
    /** The different generated value that this one replaces, redacted in the same way. */
    readonly replaces?: string;
}

export declare interface WebhookCertificate {
    /** What to serve now. */
    readonly current: ServingKeyPair;
    /** Calls `listener` with the current pair at once, and then with each new one. The result removes the listener. */
    subscribe(listener: (pair: ServingKeyPair) => void): () => void;
    /** Ends the watches and timers. The Secrets and caBundles stay. */
    stop(): Promise<void>;
}

/** Durations are written as in `15m`, `90d` or `1y`. */
export declare interface WebhookCertificateOptions {
    /** The Service in front of the webhook server. */
    readonly service: string;
    /** By default the pod's own, or the kubeconfig context's. */
    readonly namespace?: string | undefined;
    /** The serving certificate's Secret; `manager-serving-cert` by default. */
    readonly secret?: string | undefined;
    /** The CA's Secret; `webhook-serving-ca` by default. */
    readonly caSecret?: string | undefined;
    /** Keys of the Secret that get copies of `tls.crt`, `tls.key` and `ca.crt`. */
    readonly secretKeys?: {
        readonly cert: string;
        readonly key: string;
        readonly ca: string;
    } | undefined;
    /** More DNS names or IP addresses for the certificate. */
    readonly sans?: readonly string[] | undefined;
    /** `1y` by default. */
    readonly validity?: string | undefined;
    /** `10y` by default. */
    readonly caValidity?: string | undefined;
    /** How long a replaced CA stays trusted; `5m` by default. */
    readonly grace?: string | undefined;
    /** `ECDSA-P256` by default. */
    readonly keyType?: "ECDSA-P256" | "ECDSA-P384" | "RSA-2048" | "RSA-3072" | "RSA-4096" | undefined;
    /** Replace OpenShift's service-ca or kube-webhook-certgen. */
    readonly takeOver?: boolean | undefined;
    /** Replace cert-manager, and delete the Certificate that writes the Secret. */
    readonly fromCertManager?: boolean | undefined;
    /** A path. By default `KUBECONFIG`, `~/.kube/config`, or the pod's ServiceAccount. */
    readonly kubeconfig?: string | undefined;
    readonly context?: string | undefined;
    /** How long to wait for the first certificate; `1m` by default. */
    readonly timeout?: string | undefined;
    /** Aborting it is the same as `stop()`, and also ends the wait for the first certificate. */
    readonly signal?: AbortSignal | undefined;
    /** By default, warnings and errors go to standard error. */
    readonly onEvent?: ((event: WebhookEvent) => void) | undefined;
}

/** Something that was done, or that went wrong. It never holds a key. */
export declare interface WebhookEvent {
    readonly level: "info" | "warn" | "error";
    readonly message: string;
    /** What a person can do about it. */
    readonly fix?: string | undefined;
}

export { }
