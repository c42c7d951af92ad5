// Remembers the loop's folder as it was when the loop was turned on, until the loop ends.
import * as fs from "node:fs";
import { dirname } from "node:path";
import type * as Pi from "@earendil-works/pi-coding-agent";
import { isFile } from "../../index.ts";
import { privateFile, readJson } from "../util/files.ts";
import { type ChangedFile, changedSince, type FileMark, type Stamp } from "./stamps.ts";

export function storeStart(ctx: Pi.ExtensionContext, { head, stamps }: FileMark): void {
  fs.mkdirSync(dirname(privateFile(ctx)), { recursive: true });
  fs.writeFileSync(privateFile(ctx), JSON.stringify({ head, stamps: [...stamps] }), { mode: 0o600 });
}

export function markAtStart(ctx: Pi.ExtensionContext): FileMark | undefined {
  const { head, stamps } = readJson<{ head?: string; stamps?: [string, Stamp][] }>(privateFile(ctx)) ?? {};
  return stamps && { head, stamps: new Map(stamps) };
}

/** The files that have changed since the loop was turned on. Returns nothing if they were not recorded then. */
export async function changedSinceStart(ctx: Pi.ExtensionContext): Promise<ChangedFile[] | undefined> {
  const mark = markAtStart(ctx);
  return mark && changedSince(ctx, mark);
}

export function forgetStart(ctx: Pi.ExtensionContext): void {
  if (isFile(privateFile(ctx))) fs.rmSync(privateFile(ctx));
}
