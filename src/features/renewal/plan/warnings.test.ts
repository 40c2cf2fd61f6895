import assert from "node:assert/strict";
import { test } from "node:test";
import { makeAuthority, makeCredential } from "../../../../test/harness/pki.ts";
import { DAY, later } from "../../../core/base/duration.ts";
import { graphOf } from "../../../core/trust/model.ts";
import { renewalWarnings } from "./warnings.ts";

test("an expired serving certificate is left to a kubelet that rotates it", () => {
  const ca = makeAuthority();
  const fixFor = (renewer) => {
    const serving = { ...makeCredential("kubelet-serving", ca), renewer };
    const graph = graphOf([{ ...ca, key: undefined }, serving], [], [], { kubeletServing: serving.name });
    return renewalWarnings(graph, [], [serving], { now: later(serving.certificate.notAfter, DAY) })[0].fix;
  };
  assert.match(fixFor("kubelet"), /^the kubelet asks for a new one.*kubectl get csr$/);
  for (const renewer of ["nobody", "external"])
    assert.match(fixFor(renewer), /^kubetrust renew kubelet-serving # .*kubectl certificate approve/);
});
