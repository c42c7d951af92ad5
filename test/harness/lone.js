// index.ts, copied alone to a folder outside the project.
import { copyFileSync, mkdirSync, renameSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { EXTENSION } from "./sandbox.js";

// Pi keeps what it has transpiled by the file's path, so that stays the same from run to run.
const folder = join(tmpdir(), `pi-loop-lone-${process.getuid?.() ?? ""}`);
mkdirSync(folder, { recursive: true });
copyFileSync(join(EXTENSION, "index.ts"), join(folder, `${process.pid}`));
renameSync(join(folder, `${process.pid}`), join(folder, "loop.ts"));

export const LONE = ["-e", join(folder, "loop.ts")];
/** The same sandbox, for a Pi that loads the lone file. */
export const lone = (box) => ({ ...box, load: LONE, errors: (box.errors ??= []) });
