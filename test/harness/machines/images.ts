// Container images, put together from files, since no registry can be reached and no container engine runs on the host.
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import * as fs from "node:fs";
import { basename, dirname, join } from "node:path";
import { librariesOf } from "../../../scripts/air-gap/runtime.mjs";
import { program, scratch } from "../context.ts";

export const REGISTRY = "registry.example.com";
export const NODE_IMAGE = `${REGISTRY}/node:24`;
export const BUSYBOX_IMAGE = `${REGISTRY}/pause:3.10.1`;
export const ETCD_TAG = "3.5.16-0";

const LIBRARIES = "usr/lib/x86_64-linux-gnu";

export interface Layer {
  content: Buffer;
  /** The machines' disk has it already, so an archive only names it. */
  preloaded?: boolean;
}

export interface Image {
  names: string[];
  layers: Layer[];
  config: { Entrypoint: string[]; Cmd?: string[]; User?: string };
}

/** The top folder of Debian 13's files. */
export function debianRoot(): string {
  return dirname(dirname(dirname(fs.realpathSync(program("etcd-3.5.16")))));
}

/** A layer with these files and links, by their path in the image. The same files always give the same bytes. */
export function layer(files: Record<string, string>, links: Record<string, string> = {}): Layer {
  const folder = scratch("layer");
  for (const path of Object.keys({ ...files, ...links }))
    fs.mkdirSync(dirname(join(folder, path)), { recursive: true });
  for (const [path, source] of Object.entries(files)) {
    fs.cpSync(source, join(folder, path), { recursive: true, dereference: true });
  }
  for (const [path, target] of Object.entries(links)) fs.symlinkSync(target, join(folder, path));
  const fixed = ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", "--mode=go=rX"];
  const content = execFileSync("tar", ["-c", ...fixed, "-C", folder, "."], { maxBuffer: Infinity });
  fs.rmSync(folder, { recursive: true });
  return { content };
}

function fromDebian(paths: string[]): Record<string, string> {
  return Object.fromEntries(paths.map((path) => [path, join(debianRoot(), path)]));
}

function glibcLayer(): Layer {
  const names = ["ld-linux-x86-64.so.2", "libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "libresolv.so.2"];
  const loader = { "lib64/ld-linux-x86-64.so.2": `/${LIBRARIES}/ld-linux-x86-64.so.2` };
  return layer(fromDebian(names.map((name) => join(LIBRARIES, name))), loader);
}

/** A shell, and the iptables that kube-proxy runs. The kernel's nftables has no IP families, so it is the legacy one. */
function toolsLayer(): Layer {
  const libraries = ["libxtables.so.12", "libip4tc.so.2", "libip6tc.so.2", "xtables"].map((name) =>
    join(LIBRARIES, name),
  );
  const programs = ["usr/bin/busybox", "usr/sbin/xtables-legacy-multi"];
  const iptables = ["iptables", "ip6tables"].flatMap((name) => [name, `${name}-save`, `${name}-restore`]);
  const links = [
    ...iptables.map((name) => [`usr/sbin/${name}`, "xtables-legacy-multi"]),
    ...["sh", "sleep", "httpd", "cat"].map((name) => [`usr/bin/${name}`, "busybox"]),
  ];
  return layer(fromDebian([...libraries, ...programs]), Object.fromEntries(links));
}

/** Node where the distroless image has it, with its libraries and nothing else: no shell. */
export function nodeLayers(): Layer[] {
  const node = fs.realpathSync(program("node-24"));
  const prefix = dirname(dirname(node));
  const own = [...librariesOf(node).libraries].filter(([, path]) => path.startsWith(prefix));
  const libraries = Object.fromEntries(own.map(([name, path]) => [`nodejs/lib/${name}`, path]));
  return [glibcLayer(), layer({ "nodejs/bin/node": node, ...libraries })];
}

function programImage(name: string, source: string, base: Layer[]): Image {
  const path = `/usr/local/bin/${basename(fs.realpathSync(source))}`;
  return {
    names: [`${REGISTRY}/${name}`],
    layers: [...base, layer({ [path]: source })],
    config: { Entrypoint: [path] },
  };
}

/** What is the same for every version of Kubernetes. */
export function commonImages(): Image[] {
  const pause = { Entrypoint: ["sleep", "2147483647"] };
  return [
    { names: [BUSYBOX_IMAGE, `${REGISTRY}/pause:3.10`], layers: [glibcLayer(), toolsLayer()], config: pause },
    { names: [NODE_IMAGE], layers: nodeLayers(), config: { Entrypoint: ["/nodejs/bin/node"] } },
    programImage(`etcd:${ETCD_TAG}`, program("etcd-3.5.16"), [glibcLayer()]),
  ];
}

/** The control plane and kube-proxy, from the programs in `folder`. */
export function kubernetesImages(version: string, folder: string): Image[] {
  const base = [glibcLayer(), toolsLayer()];
  const names = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"];
  return names.map((name) => programImage(`${name}:v${version}`, join(folder, name), base));
}

/** Writes an archive in the OCI image layout, which `ctr images import` reads, and gives its path. */
export function writeArchive(images: Image[]): string {
  const folder = scratch("images");
  fs.mkdirSync(join(folder, "blobs/sha256"), { recursive: true });
  const store = (kind: string, { content, preloaded }: Layer) => {
    const hash = createHash("sha256").update(content).digest("hex");
    if (!preloaded) fs.writeFileSync(join(folder, "blobs/sha256", hash), content);
    return { mediaType: `application/vnd.oci.image.${kind}`, digest: `sha256:${hash}`, size: content.length };
  };
  const storeJson = (kind: string, value: object) =>
    store(`${kind}.v1+json`, { content: Buffer.from(JSON.stringify(value)) });
  const manifests = images.flatMap((image) => {
    const layers = image.layers.map((each) => store("layer.v1.tar", each));
    const config = storeJson("config", {
      architecture: "amd64",
      os: "linux",
      config: { Env: ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"], ...image.config },
      rootfs: { type: "layers", diff_ids: layers.map(({ digest }) => digest) },
    });
    const manifest = storeJson("manifest", { schemaVersion: 2, config, layers });
    return image.names.map((name) => ({ ...manifest, annotations: { "io.containerd.image.name": name } }));
  });
  fs.writeFileSync(join(folder, "index.json"), JSON.stringify({ schemaVersion: 2, manifests }));
  fs.writeFileSync(join(folder, "oci-layout"), JSON.stringify({ imageLayoutVersion: "1.0.0" }));
  execFileSync("tar", ["-cf", `${folder}.tar`, "-C", folder, "oci-layout", "index.json", "blobs"]);
  fs.rmSync(folder, { recursive: true });
  return `${folder}.tar`;
}
