// A folder imports only from the folders listed before it.
const layers = ["input", "x509", "kubeconfig", "trust", "bootstrap", "node", "cluster", "daemon", "cli"];
const pure = "^src/(input|x509|kubeconfig|trust|bootstrap)/";

module.exports = {
  forbidden: [
    ...layers.slice(0, -1).map((layer, index) => ({
      name: `${layer}-imports-only-from-above`,
      severity: "error",
      from: { path: `^src/${layer}/` },
      to: { path: `^src/(${layers.slice(index + 1).join("|")})/` },
    })),
    {
      name: "deciding-does-no-io",
      severity: "error",
      from: { path: pure },
      to: { dependencyTypes: ["core"], path: "^(node:)?(fs|child_process|tls|https?)(/|$)" },
    },
  ],
  options: { parser: "swc", doNotFollow: { path: "node_modules" }, exclude: { path: "\\.test\\.ts$" } },
};
