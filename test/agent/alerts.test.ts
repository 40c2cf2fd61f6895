// needs: promtool
// takes: 2s
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { ok, repository, run, scratch } from "../harness/lab.ts";

const RULES = join(repository, "deploy/chart/rules/agent.yaml");
const [MINUTE, HOUR, DAY] = [60, 3600, 86_400];
/** Time starts at 0, and alerts are looked at after ten minutes. */
const NOW = 10 * MINUTE;

const steady = (name, value, labels = "") => ({
  series: `${name}{job="j",instance="cp1"${labels}}`,
  values: `${value}+0x20`,
});

function certificate(lifetime: number, left: number, renewer = "kubetrust") {
  const labels = `,certificate="c",renewed_by="${renewer}"`;
  return [
    steady("x509_cert_not_after", Math.round(NOW + left * lifetime), labels),
    steady("kubetrust_certificate_lifetime_seconds", lifetime, labels),
  ];
}
const lastSuccess = (ago) => steady("kubetrust_agent_last_success_timestamp_seconds", NOW - ago);
const owedFor = (time) => steady("kubetrust_agent_restart_owed_since_timestamp_seconds", NOW - time, ',component="x"');
const waitingFor = (time) =>
  steady("kubetrust_agent_request_waiting_since_timestamp_seconds", NOW - time, ',signer="s"');
const failedRecoveries = (values) => ({
  ...steady("kubetrust_worker_recovery_requests_total", 0, ',result="failed"'),
  values,
});

const vaultToken = (left) => [
  steady("kubetrust_signer_token_expiry_timestamp_seconds", NOW + left, ',ca="ca"'),
  steady("kubetrust_signer_token_lifetime_seconds", 32 * DAY, ',ca="ca"'),
];

const CASES = [
  ...[15 * MINUTE, 6 * HOUR, 365 * DAY].flatMap((lifetime) => [
    [`${lifetime}s, just due`, certificate(lifetime, 0.3), []],
    [`${lifetime}s, overdue`, certificate(lifetime, 0.15), ["RenewalOverdue"]],
    [`${lifetime}s, nearly over`, certificate(lifetime, 0.03), ["RenewalOverdue", "CertificateNearlyExpired"]],
    [`${lifetime}s, expired`, certificate(lifetime, -0.01), ["CertificateExpired"]],
    [`${lifetime}s, a kubelet that rotates late`, certificate(lifetime, 0.11, "kubelet"), []],
    [
      `${lifetime}s, a kubelet that does not rotate`,
      certificate(lifetime, 0.03, "kubelet"),
      ["CertificateNearlyExpired"],
    ],
  ]),
  ["a self-signed kubelet certificate", certificate(365 * DAY, -0.1, "nobody"), []],
  ["a certificate that K3s has not renewed", certificate(365 * DAY, 0.15, "distribution"), ["RenewalOverdue"]],
  ["a CA file that would stop K3s", [steady("kubetrust_start_hazard", 1, ',filepath="f"')], ["NextStartAtRisk"]],
  ["a CA with two years left", certificate(3650 * DAY, 0.2, "rotation"), []],
  ["a CA with half a year left", certificate(3650 * DAY, 0.05, "rotation"), ["AuthorityEnding"]],
  ["an agent at rest", [...certificate(15 * MINUTE, 0.9), lastSuccess(75)], []],
  ["five minutes of failure at 15m", [...certificate(15 * MINUTE, 0.9), lastSuccess(5 * MINUTE)], ["AgentFailing"]],
  ["an hourly timer", [...certificate(30 * DAY, 0.9), lastSuccess(HOUR + MINUTE)], []],
  ["a timer that has stopped", [...certificate(365 * DAY, 0.9), lastSuccess(3 * HOUR)], ["AgentFailing"]],
  ["a restart that waits for its turn", [...certificate(6 * HOUR, 0.9), owedFor(4 * MINUTE)], []],
  ["a restart that is late at 15m", [...certificate(15 * MINUTE, 0.9), owedFor(4 * MINUTE)], ["RestartOwed"]],
  ["a signer that signs", [steady("kubetrust_signer_up", 1, ',ca="ca"')], []],
  ["a signer that failed just now", [{ ...steady("kubetrust_signer_up", 1, ',ca="ca"'), values: "1+0x9 0" }], []],
  ["a token with weeks left", vaultToken(20 * DAY), []],
  ["a token with days left", vaultToken(3 * DAY), ["SignerTokenExpiring"]],
  ["a sealed signer", [steady("kubetrust_signer_up", 0, ',ca="ca"')], ["SignerFailing"]],
  ["a request that waits for another agent to take over", [waitingFor(20)], []],
  ["a request that nobody signs", [waitingFor(2 * MINUTE)], ["RequestsWaiting"]],
  ["a worker whose key is recorded", [steady("kubetrust_worker_recovery_recorded", 1)], []],
  ["a worker whose key is not recorded", [steady("kubetrust_worker_recovery_recorded", 0)], ["WorkerNotRecorded"]],
  ["a recovery that failed once", [failedRecoveries("0+0x7 1+0x12")], []],
  ["recoveries that keep failing", [failedRecoveries("0+2x20")], ["WorkerRecoveryFailing"]],
  ["an agent that is gone", [{ ...lastSuccess(0), values: "0 60 stale" }], ["AgentGone"]],
];

async function check(cases) {
  const tests = cases.map(([name, series, firing]) => ({
    name,
    interval: "1m",
    input_series: series,
    promql_expr_test: [
      {
        expr: 'count by (alertname) (ALERTS{alertstate="firing"})',
        eval_time: `${NOW}s`,
        exp_samples: firing.map((alert) => ({ labels: `{alertname="Kubetrust${alert}"}`, value: 1 })),
      },
    ],
  }));
  const file = join(scratch(), "tests.yaml");
  writeFileSync(file, JSON.stringify({ rule_files: [RULES], evaluation_interval: "30s", tests }));
  return await run(["promtool", "test", "rules", file]);
}

test("each alert fires at its share of a lifetime, and not before", async () => {
  await ok(run(["promtool", "check", "rules", RULES]));
  await ok(check(CASES));
  assert.notEqual((await check([["a wrong expectation", certificate(HOUR, 0.15), []]])).status, 0);
});
