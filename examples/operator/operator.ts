// The webhooks of a small operator: they validate Widgets, and convert them between two versions.
// The lines that name `certificate` are all that it needs for TLS.
import { createServer } from "node:https";
import { json } from "node:stream/consumers";
import { keepWebhookCertificate } from "kubetrust";

interface Widget {
  apiVersion: string;
  /** v1 has `replicas` where v1alpha1 had `count`. */
  spec?: { replicas?: number; count?: number };
}

interface Review {
  apiVersion: string;
  kind: string;
  request: { uid: string; object: Widget; objects: Widget[]; desiredAPIVersion: string };
}

function validate({ object }: Review["request"]): object {
  if ((object.spec?.replicas ?? 0) <= 10) return { allowed: true };
  return { allowed: false, status: { message: "a Widget has at most 10 replicas" } };
}

function convert({ objects, desiredAPIVersion: apiVersion }: Review["request"]): object {
  const convertedObjects = objects.map((widget) => {
    const size = widget.spec?.replicas ?? widget.spec?.count;
    return { ...widget, apiVersion, spec: apiVersion.endsWith("/v1") ? { replicas: size } : { count: size } };
  });
  return { result: { status: "Success" }, convertedObjects };
}

const certificate = await keepWebhookCertificate({ service: "widget-webhook" });

const server = createServer(certificate.current, async (incoming, outgoing) => {
  try {
    const { apiVersion, kind, request } = (await json(incoming)) as Review;
    const response = { uid: request.uid, ...(kind === "ConversionReview" ? convert(request) : validate(request)) };
    outgoing.setHeader("content-type", "application/json").end(JSON.stringify({ apiVersion, kind, response }));
  } catch {
    outgoing.writeHead(400).end("expected an AdmissionReview or a ConversionReview\n");
  }
});
certificate.subscribe((pair) => server.setSecureContext(pair));
server.listen(9443, () => console.log("serving on :9443"));

process.once("SIGTERM", () => {
  server.close();
  void certificate.stop();
});
