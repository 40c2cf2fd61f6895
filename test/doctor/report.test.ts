// needs: kubernetes, chromium
// takes: 6s
// `doctor -o html` in a real browser. With SCREENSHOT=docs/images/report.png, this also makes the picture in the docs.
import assert from "node:assert/strict";
import { chmodSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { after, test } from "node:test";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";
import { DAY, later } from "../../src/core/base/duration.ts";
import { createNode, type LabNode, program, repository, scratch } from "../harness/lab.ts";
import { makeCredential } from "../harness/pki.ts";
import { addNamedCertificate, corporate, doctor, editFile, NAME, PKI, readPair, writePair } from "./fixtures.ts";

const stock = await createNode({ kubelet: true });
const browser = await chromium.launch({ executablePath: program("chromium") });
after(() => browser.close());

async function open(node: LabNode) {
  const { stdout } = await node.kubetrust(["doctor", "-o", "html"]);
  assert.doesNotMatch(stdout, /PRIVATE KEY|LS0tLS1/);
  const path = join(scratch(), "report.html");
  writeFileSync(path, stdout);
  const page = await browser.newPage({ viewport: { width: 1080, height: 800 }, offline: true });
  const events: string[] = [];
  page.on("request", (request) => events.push(request.url())).on("console", (message) => events.push(message.text()));
  await page.goto(pathToFileURL(path).href);
  assert.deepEqual(events, [pathToFileURL(path).href]);
  return page;
}

test("the page shows the findings, marks the broken link, and orders the timeline", async () => {
  const node = stock.clone();
  addNamedCertificate(node);
  await node.kubetrust(["kubeconfig", "sync"]);
  node.write("/etc/kubernetes/kubelet.conf", stock.read("/etc/kubernetes/kubelet.conf").replace(node.address, NAME));
  const dates = { notBefore: later(new Date(), -353 * DAY), notAfter: later(new Date(), 12 * DAY) };
  writePair(
    node,
    "apiserver-etcd-client",
    makeCredential("kube-apiserver-etcd-client", readPair(node, "etcd/ca"), dates),
  );
  chmodSync(node.path(`${PKI}/sa.key`), 0o644);
  const page = await open(node);

  assert.deepEqual(
    await page.locator("article code").allTextContents(),
    (await doctor(node)).map(({ fix }) => fix),
  );
  const broken = await page.locator("#diagram .link.error title").allTextContents();
  assert.equal(broken.length, 1);
  assert.match(broken[0], /^kubelet .* as api.corp.example: unknown-authority$/);
  assert.equal(await page.locator("#diagram .link.warning").count(), 1);
  assert.equal(await page.locator("#timeline .bar.warning .name").textContent(), "apiserver-etcd-client");
  assert.equal(await page.locator("#timeline .name").first().textContent(), "apiserver-etcd-client");
  const clipped = await page
    .locator("svg text")
    .evaluateAll((texts) =>
      texts
        .filter((text) => text.getBBox().x < 0 || text.getBBox().x + text.getBBox().width > 1000)
        .map((text) => text.textContent),
    );
  assert.deepEqual(clipped, []);
  if (process.env.SCREENSHOT)
    await page.screenshot({ path: resolve(repository, process.env.SCREENSHOT), fullPage: true });
});

test("a healthy node has no marks, and the page fits a phone", async () => {
  const page = await open(stock);
  await page.setViewportSize({ width: 380, height: 700 });
  assert.equal(await page.locator("b").textContent(), "No findings");
  assert.equal(await page.locator(".error, .warning").count(), 0);
  assert.ok((await page.locator("#diagram .link").count()) > 15);
  assert.ok((await page.evaluate("document.documentElement.scrollWidth")) <= 380);
});

test("markup in a certificate's name stays text", async () => {
  const node = stock.clone();
  addNamedCertificate(node, corporate("</p><img src=x onerror=alert(1)>"));
  editFile(node, "/etc/kubernetes/admin.conf", node.address, NAME);
  const page = await open(node);
  assert.equal(await page.locator("img").count(), 0);
  assert.match((await page.locator("article").first().textContent()) ?? "", /img src=x onerror/);
});
