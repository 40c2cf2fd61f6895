// docs/design/architecture.md explains these rules. A folder imports only from the folders listed before it.
const order = [
  ...["base", "x509", "kubeconfig", "trust", "issuance"].map((name) => `core/${name}`),
  ...["host", "kube", "signers", "layouts", "transaction", "node", "runtime"].map((name) => `system/${name}`),
  ...["renewal", "rotation", "kubelets", "webhook", "bootstrap", "bundles", "inventory", "doctor"].map(
    (name) => `features/${name}`,
  ),
  ...["agent", "controller", "cli"].map((name) => `programs/${name}`),
];
const pure = "^src/(core|features/[^/]+/plan)/";

const forbid = (name, from, to) => ({ name, severity: "error", from, to });

module.exports = {
  forbidden: [
    ...order
      .slice(0, -1)
      .map((folder, index) =>
        forbid(
          `${folder}-imports-only-earlier-folders`,
          { path: `^src/${folder}/` },
          { path: `^src/(${order.slice(index + 1).join("|")})/` },
        ),
      ),
    forbid(
      "every-file-is-in-a-listed-folder",
      { path: "^src/" },
      { path: "^src/", pathNot: `^src/(${order.join("|")})/` },
    ),
    forbid(
      "these-features-import-no-other",
      { path: "^src/features/(renewal|rotation|kubelets|webhook|bootstrap)/" },
      { path: "^src/features/", pathNot: "^src/features/$1/" },
    ),
    forbid("no-cycles", { path: "^src/" }, { circular: true }),
    forbid("pure-code-imports-only-pure-code", { path: pure }, { path: "^src/", pathNot: pure }),
    forbid(
      "pure-code-does-no-io",
      { path: pure },
      { dependencyTypes: ["core"], path: "^(node:)?(fs|child_process|tls|https?|http2|dns|os|readline|timers)(/|$)" },
    ),
    forbid(
      "only-layouts-know-a-distribution",
      { path: "^src/", pathNot: "^src/system/layouts/" },
      { path: "^src/system/layouts/[^/]+/" },
    ),
  ],
  options: { parser: "swc", doNotFollow: { path: "node_modules" }, exclude: { path: "\\.test\\.ts$" } },
};
