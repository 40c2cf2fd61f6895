// Tells the user which copies of a key are gone, which are left, and what was not checked.
import type { Purge } from "../../../features/rotation/keys/purge.ts";
import { note, warn } from "../output/terminal.ts";

export function printPurge({ purged, keyCopies, unchecked }: Purge): void {
  for (const place of purged) note(`purged: ${place}`);
  for (const { message, fix } of keyCopies) warn(message, fix);
  for (const reason of unchecked) note(`not checked: ${reason}`);
}
