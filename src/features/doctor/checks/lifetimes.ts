// Finds certificates that still work but will soon expire.
import { formatDuration, formatTime, later, MINUTE, YEAR } from "../../../core/base/duration.ts";
import { endsSoon } from "../../../core/issuance/lifetime.ts";
import { issuersOf } from "../../../core/trust/bundle.ts";
import { linkFaults } from "../../../core/trust/links.ts";
import { allOf, type Credential, find } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import { staleCopies } from "../../../system/node/user-copies.ts";
import type { Diagnosis, Examination } from "../examination.ts";
import { command, extendFix, isRenewable, renewFix, syncFix } from "../fixes.ts";

function expiresSoon({ now }: Examination, certificate: Certificate, subject: string, fix: string): Diagnosis {
  const left = formatDuration(certificate.notAfter.getTime() - now.getTime());
  const message = `"${certificate.subject}" expires in ${left}, at ${formatTime(certificate.notAfter)}`;
  return { code: "expires-soon", severity: "warning", subject, message, fix };
}

export function checkHorizon(exam: Examination): Diagnosis[] {
  const { node } = exam;
  const leaves = allOf(node, "credential").flatMap((credential): Diagnosis[] => {
    const { name, certificate, location, renewer, authority } = credential;
    const links = node.links.filter((link) => link.credential === name);
    const issuer = find(node, "authority", authority)?.certificate;
    if ((renewer === "nobody" && links.length === 0) || !endsSoon(certificate, exam.now, exam.horizon, issuer))
      return [];
    return [{ ...expiresSoon(exam, certificate, location.path, renewFix(exam, credential)), links }];
  });

  // An expiring CA is reported only if a link has no other path to a trusted certificate.
  const authorities = node.links.flatMap((link) => {
    const [presented, trusted] = [find(node, "credential", link.credential), find(node, "bundle", link.bundle)];
    if (!presented || !trusted) return [];
    return [...presented.chain, ...trusted.certificates].flatMap((ca): Diagnosis[] => {
      if (!ca.isCA || !endsSoon(ca, exam.now, exam.horizon)) return [];
      const then = linkFaults(node, link, later(ca.notAfter, 1));
      if (!then.some(({ code, certificate }) => code === "expired" && certificate?.equals(ca))) return [];
      const authority = allOf(node, "authority").find(({ certificate }) => certificate.equals(ca));
      const where = authority?.location ?? (presented.chain.includes(ca) ? presented : trusted).location;
      const hasSuccessor = exam.wanted.some((each) => each.keyId === ca.keyId && each.notAfter > ca.notAfter);
      const fix = (hasSuccessor && syncFix(exam, trusted.name)) || extendFix(exam, authority, where);
      return [{ ...expiresSoon(exam, ca, where.path, fix), links: [link] }];
    });
  });
  return [...leaves, ...authorities];
}

/** These are only warnings, because the cluster does not depend on a user's copy of admin.conf. */
export function checkUserCopies({ node, lone, now, horizon }: Examination): Diagnosis[] {
  return (lone ? [] : staleCopies(node, now)).flatMap(({ copy: { certificate, location }, message, fix }) => {
    const code = certificate.notAfter < now ? "expired" : endsSoon(certificate, now, horizon) && "expires-soon";
    return code ? { code, severity: "warning", subject: location.path, message, fix } : [];
  });
}

/** Checks the certificate with which the API server calls itself. No file holds it. */
export function checkLoopback(exam: Examination, certificate: Certificate): Diagnosis[] {
  const subject = exam.node.pods.get("kube-apiserver")?.path ?? "kube-apiserver";
  const fix = command(exam, "restart", "kube-apiserver");
  const fault = timeFault(certificate, exam.now);
  if (!fault)
    return endsSoon(certificate, exam.now, exam.horizon) ? [expiresSoon(exam, certificate, subject, fix)] : [];
  const message = `kube-apiserver cannot call itself: ${fault.message}`;
  return [{ code: fault.code, severity: "error", subject, message, fix }];
}

/**
 * A certificate that outlives its CA stops working before its own notAfter, which is the date that monitoring reads.
 */
export function checkOutlives(exam: Examination): Diagnosis[] {
  const { node, now } = exam;
  return allOf(node, "authority").flatMap((authority): Diagnosis[] => {
    const [first] = [authority.certificate, ...issuersOf(authority.certificate, authority.chain)].sort(
      (a, b) => a.notAfter.getTime() - b.notAfter.getTime(),
    );
    // kubespray gives the CA and its certificates a century each, so every later one outlives it, to no effect.
    if (!first || first.notAfter < now || first.notAfter > later(now, 25 * YEAR)) return [];
    const outlives = ({ certificate }: Credential): boolean =>
      certificate.notAfter > later(first.notAfter, MINUTE) && certificate.isSignedBy(authority.certificate);
    const [leaf, ...others] = allOf(node, "credential").filter(outlives);
    if (!leaf) return [];
    const names = [leaf, ...others].map(({ name }) => name);
    return [
      {
        code: "outlives-issuer",
        severity: "warning",
        subject: authority.location.path,
        message: `${names.join(", ")} will stop working early, at ${formatTime(first.notAfter)}, when "${first.subject}" expires`,
        fix: isRenewable(exam, leaf)
          ? `${command(exam, "renew", ...names)} # to renew beyond that date, first extend the CA: kubetrust rotate-ca ${authority.name} --extend`
          : extendFix(exam, authority, authority.location),
      },
    ];
  });
}
