// What a program says when it can't load a file of certificates, keys or credentials.
import { aboutFile, anyOf, type Symptom } from "./symptom.ts";

/** The endings that tell a file of certificates, keys or credentials from the many others that a log mentions. */
const TRUST_FILE =
  /(?:\.(?:crt|key|pem|pub|cer|cert|jks|p12)|kubeconfig|\.kube[/\\]{1,4}config|serviceaccount\/token|(?:k3s|rke2)\.yaml|(?:admin|kubelet|scheduler|controller-manager|kube-proxy)\.conf)/;
export const FILE = `(?<file>[\\w./~:@+\\\\-]{0,300}?${TRUST_FILE.source})`;
const IS_TRUST_FILE = new RegExp(`^(?!//).{1,300}${TRUST_FILE.source}$`);

/** The files of certificates, keys and credentials that a line names. */
export function filesIn(line: string): string[] {
  return [...new Set(line.match(/[\w./~@+-]+/g))].filter((word) => IS_TRUST_FILE.test(word)).slice(0, 4);
}

/** The ways of Go, Python, Node and Java to say that a file failed to open, with the system's words and their code. */
function failedOpen(words: string, code: string): RegExp {
  const forms = [
    `\\b(?:open|l?stat) ${FILE}: (?:${words})`,
    `(?:${words}|${code})(?::|, open|, stat) QUOTE${FILE}QUOTE`,
    `Exception: ${FILE} \\((?:${words})`,
    `fopen\\('?${FILE}(?<=(?:${words}).{0,400})`,
  ];
  return anyOf(...forms.map((form) => new RegExp(form)));
}

export const WHAT_IS_WRONG =
  "this names what is wrong with a file: kubetrust bundle FILE, or kubetrust doctor --kubeconfig FILE";

const MISSING = {
  code: "missing",
  cause: "A certificate, key or kubeconfig does not exist where the program looks. In a pod, it may not be mounted.",
  fix: "restore the file, or correct the flag or volume that names it; on a node, kubetrust doctor prints the command",
};

const LOADING: readonly Symptom[] = [
  {
    code: "missing",
    pattern: anyOf(/open \/var\/run\/secrets\/kubernetes\.io\/serviceaccount\/(token|ca\.crt): no such file/),
    cause: "The program looks for a pod's service-account files. They are not mounted, or it does not run in a pod.",
    fix: "set automountServiceAccountToken: true for the pod, or give the program a kubeconfig",
  },
  {
    code: "missing",
    pattern: anyOf(/open (?<file>[\w./-]{0,200}\/serving-certs\/tls\.(crt|key)): no such file/),
    cause: "A webhook's server finds no certificate: its Secret is not mounted there, or has not been filled.",
    fix: "mount the Secret at that folder; this fills it: kubetrust webhook ensure --namespace NAMESPACE --service SERVICE",
  },
  {
    code: "missing",
    pattern: anyOf(/configmaps? QUOTEkube-root-ca\.crtQUOTE not found/),
    cause: "The controller-manager has not published the cluster's CA in this namespace, so pods there can't start.",
    fix: "check that the controller-manager runs, and give its log to kubetrust explain",
    findings: ["not-running"],
  },
  { ...MISSING, pattern: failedOpen("no such file or directory|The system cannot find the (?:file|path)", "ENOENT") },
  {
    ...MISSING,
    pattern: anyOf(
      new RegExp(
        `(does(n't| not) exist|not found|no such file)(?<=${TRUST_FILE.source}\\W{1,4}(file |was |is )?[a-z' ]{9,14})`,
      ),
      new RegExp(
        `(does(n't| not) exist|not found|no such file( or directory)?)(?=(:| at| in) \\S{1,300}${TRUST_FILE.source}\\b)`,
      ),
      /no such file or directory(?<=\b(cert|certificate|(private|client|TLS).key|key ?pair|kubeconfig|CA file)\b.{0,200})(?<!(\.sock|\.yaml|\.json|\bexec\b.{0,200}): no such file or directory)/,
      /\b(certificate|cert|key|CA|kubeconfig) file (\S{1,300} )?(does(n't| not) exist|(was |is )?not found)/,
    ),
  },
  { ...MISSING, pattern: anyOf(new RegExp(`NoSuchFileException: ${FILE}(?![\\w./])`)) },
  {
    code: "missing",
    pattern: anyOf(/no API token found for service account/),
    cause: "The controller-manager has not made the ServiceAccount's token: it is down, or has no key to sign with.",
    fix: "check that it runs, with --service-account-private-key-file",
  },
  {
    code: "missing",
    pattern: anyOf(/KeyFile and CertFile (are not presented|must both be present)/),
    cause: "etcd has an https URL, and was not given both a certificate and a key for it.",
    fix: "set --cert-file and --key-file, and for a peer URL --peer-cert-file and --peer-key-file",
  },
  {
    code: "missing",
    pattern: anyOf(/certificate and key must be supplied as a pair/),
    cause: "One file of a certificate and key is gone. The program makes a new pair only if both are.",
    fix: "restore the other file, or move this one away; on a node, kubetrust doctor prints the command",
  },
  {
    code: "missing",
    pattern: anyOf(
      /missing filename for (serving cert|ca bundle)/,
      /(?<="command failed" err=")open : no such file or directory/,
      /--service-account-signing-key-file(, --service-account-issuer, and --api-audiences should be specified together| and --service-account-issuer are required)/,
      /--service-account-key-file is a required flag/,
    ),
    cause: "A flag that must name a file, such as a certificate or its key, is empty or not set.",
    fix: "set it in the program's manifest or unit; on a node, kubetrust doctor names the flag",
  },
  {
    code: "missing",
    pattern: anyOf(/because no csr cert\/key was specified/),
    cause:
      "The controller-manager lacks --cluster-signing-cert-file or its key's flag, so it signs no kubelet's request.",
    fix: "set both flags, unless the CA is external and something else signs those requests",
  },
  {
    code: "missing",
    pattern: anyOf(/is disabled because there is no private key/),
    cause:
      "The controller-manager lacks --service-account-private-key-file, so it writes no token to service-account token Secrets.",
    fix: "set that flag to the API server's signing key, unless an external signer holds that",
  },
  {
    code: "unwritable",
    pattern: anyOf(
      /(config|\.conf|\.yaml)\.lock: (permission denied|read-only file system|file exists)(?<=kube.{0,300})/,
      new RegExp(`\\b(open|write) ${FILE}: (read-only file system|no space left on device)`),
    ),
    cause: "The program can't write a certificate, key or kubeconfig, or the lock file beside it.",
    fix: "check the folder's owner, its mount and its free space; remove a .lock file that a killed program left",
    findings: [],
  },
  {
    code: "unreadable",
    pattern: failedOpen("permission denied|access is denied|operation not permitted", "EACCES"),
    cause: "The program's user may not read a certificate, key or kubeconfig.",
    fix: "run it as the file's owner, or give its user a copy or a group that may read it; check SELinux labels too",
  },
  {
    code: "unreadable",
    pattern: anyOf(new RegExp(`\\bread ${FILE}: is a directory`)),
    cause: "There is a folder where a file should be. A container runtime makes one when it mounts a missing file.",
    fix: "remove that empty folder, and restore the file",
  },
  {
    code: "missing",
    pattern: anyOf(
      /Could not find (a suitable TLS CA certificate bundle|the TLS (certificate|key) file)/,
      /No such file or directory(?<=(SSLError|SSL validation|SSL routines|load_verify_locations|load_cert_chain).{0,300})/,
      /Service (certification|token) file does not exist/,
    ),
    cause: "A file of CAs, a certificate or a key does not exist where the client was told to look.",
    fix: "check the paths in its settings, and in variables such as SSL_CERT_FILE and REQUESTS_CA_BUNDLE",
  },
  {
    code: "unreadable",
    pattern: anyOf(
      /Invalid keystore format|keystore password was incorrect|Keystore was tampered with|DerInputStream\.getLength/,
    ),
    cause: "Java can't open its key store or trust store: the password or the type is wrong, or the file is PEM.",
    fix: "check the file and its password with: keytool -list -keystore FILE",
    findings: [],
  },
  {
    code: "unwritable",
    pattern: anyOf(
      /(creating|generat(e|ing)|writ(e|ing)) (self.signed )?(cert|key)\w{0,8}(?=.{0,400}(permission denied|read-only file system))/,
    ),
    cause: "The program makes a certificate for itself, and may not write the folder where it keeps it.",
    fix: "give it a folder that it may write, often with --cert-dir, or give it a certificate and key",
    findings: [],
  },
  {
    code: "missing",
    pattern: anyOf(
      /secrets? QUOTE(?=[\w.-]{0,200}\b(tls|certs?|certificate|ca|admission)\b(?!-manager-token))[\w.-]{1,253}QUOTE not found/,
    ),
    cause:
      "The Secret that should hold a certificate does not exist in this namespace. Its issuer has not made it yet.",
    fix: "check what should create it, such as a cert-manager Certificate or a chart's Job",
    findings: [],
  },
  {
    code: "key-mismatch",
    pattern: anyOf(
      /private key (type )?does not match public key|key[ _]values[ _]mismatch/,
      /PrivateKey doesn't match parent's PublicKey/,
    ),
    cause: "The key file is not the key of the first certificate in the certificate file.",
    fix: "restore the matching key, and put the leaf before its chain; kubetrust doctor names the pair",
    findings: ["key-mismatch"],
  },
  {
    code: "signer-is-bundle",
    pattern: anyOf(/expected 1 certificate, found \d{1,6}/),
    cause: "A --cluster-signing-cert-file of the controller-manager holds several certificates. It must hold one.",
    fix: "on that control-plane node, this prints the command that repairs it: kubetrust doctor",
    findings: ["signer-is-bundle"],
  },
  {
    code: "unreadable",
    pattern: anyOf(/unable to parse bytes as PEM block|unable to load root certificates/),
    when: ({ serverKind }) => serverKind === "webhook",
    cause: "The webhook's caBundle is not PEM: it is a placeholder that nothing replaced, or is base64-encoded twice.",
    fix: "have its injector fill it, or run: kubetrust webhook ensure --namespace NAMESPACE --service SERVICE",
    findings: [],
  },
  {
    code: "unreadable",
    pattern: anyOf(/missing content for (CA bundle|serving cert)/),
    cause: "A file of certificates or its key is empty, as after a full disk or a crash.",
    fix: "restore the file; on a node, kubetrust doctor prints the command",
  },
  {
    code: "unreadable",
    pattern: anyOf(/found a certificate rather than a key in the PEM|PEM inputs may have been switched/),
    cause: "The certificate and the key are swapped, or one file is given for both and holds only one of them.",
    fix: "give the certificate to the certificate's flag or field, and the key to the key's",
  },
  {
    code: "unreadable",
    pattern: anyOf(
      /failed to find (any PEM data in key|PEM block with type ending in)|tls: failed to parse private key/,
      /data does not contain a valid RSA or ECDSA private key|x509: failed to parse (\w{1,8} )?private key/,
      /unable to (load|set) private key|bad decrypt|InvalidKeySpecException|decryption password incorrect/,
      /Invalid DER: |algid parse error|Invalid PKCS#?[18]|JcaPEMKeyConverter is provided by/,
    ),
    cause:
      "A private key can't be read: it is empty, cut short, encrypted, not PEM, or in a format that the program lacks.",
    fix: "check it with openssl pkey -noout -in FILE; on a node, kubetrust doctor names the file",
  },
  {
    code: "unreadable",
    pattern: anyOf(
      /unable to parse bytes as PEM block|failed to find (any|certificate|QUOTECERTIFICATEQUOTE) PEM (data|block)/,
      /data does not contain any valid RSA or ECDSA (certificates|public keys)/,
      /PEM routines:[\w ]{0,40}:(no[ _]start[ _]line|bad base64 decode|bad end line)|\] PEM lib\b/,
      /x509: (malformed (tbs )?certificate|trailing data)|NO_CERTIFICATE_OR_CRL_FOUND|no certificate or crl found/,
      /error (decoding|parsing) (certificate|cert) PEM|(failed to|could not) (decode|parse) (certificate PEM|PEM block)/,
      /failed to parse (root )?certificate(?! from server)( PEM data)?|asn1: (structure|syntax) error(?<!from server.{0,80})/,
      /CertificateException: java\.io|Could not parse certificate: java|could not convert data from \S{1,300} into cert\/key pair/,
    ),
    cause: "A certificate, key or CA is not PEM: it is empty, cut short, binary DER, or base64-encoded once too often.",
    fix: WHAT_IS_WRONG,
  },
  {
    code: "unreadable",
    pattern: anyOf(/error setting certificate (file|verify locations)|could not load PEM client certificate/),
    cause: "curl can't load a file of certificates: it does not exist, may not be read, or is not PEM.",
    fix: WHAT_IS_WRONG,
  },
];

export const FILES: readonly Symptom[] = LOADING.map(aboutFile);
