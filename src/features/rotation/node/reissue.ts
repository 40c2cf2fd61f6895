// A CA that is reissued in the middle of its rotation. The rotation's records must follow, or it would put its own back.

import type { NodeGraph } from "../../../system/layouts/layout.ts";
import type { Generation, Rotation } from "../plan/model.ts";
import { readMark, saveMark } from "./mark.ts";
import { readRotation, saveRotation } from "./state.ts";

function withReissued(rotation: Rotation, reissued: readonly Generation[]): Rotation {
  const present = (generation: Generation): Generation => {
    const { certificate, chain } =
      reissued.find((each) => each.certificate.keyId === generation.certificate.keyId) ?? generation;
    return { ...generation, certificate, chain };
  };
  const authorities = rotation.authorities.map(({ name, old, next }) => ({
    name,
    old: present(old),
    next: present(next),
  }));
  return { ...rotation, authorities };
}

/** Gives the state and the mark of a rotation under way these certificates of its CAs. Needs the lock. */
export function followReissue(node: NodeGraph, reissued: readonly Generation[]): void {
  const [state, marked] = [readRotation(node.files), readMark(node)];
  if (state) saveRotation(node.files, { ...state, rotation: withReissued(state.rotation, reissued) });
  if (marked) saveMark(node, withReissued(marked, reissued));
}
