// A user's changes to a Secret. They are plain requests, since the client's own methods refuse to lose a private key.
const pathOf = ({ namespace, name }) => `/api/v1/namespaces/${namespace}/secrets/${name}`;

export const deleteSecret = (client, ref) => client.json({ method: "DELETE", path: pathOf(ref) });

export const patchSecret = (client, ref, body) =>
  client.json({ method: "PATCH", path: pathOf(ref), body, contentType: "application/merge-patch+json" });

export const applySecret = (client, secret) =>
  client.json({
    method: "PATCH",
    path: `${pathOf(secret.metadata)}?fieldManager=user&force=true`,
    body: { apiVersion: "v1", kind: "Secret", ...secret },
    contentType: "application/apply-patch+yaml",
  });
