// Writes schemas/ from the source: node --import tsx scripts/schemas.ts
import { writeFileSync } from "node:fs";
import { documentSchema } from "../src/features/bootstrap/plan/document.ts";

const path = new URL("../schemas/cluster-bootstrap.schema.json", import.meta.url);
writeFileSync(path, `${JSON.stringify(documentSchema(), null, 2)}\n`);
