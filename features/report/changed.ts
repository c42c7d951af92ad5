// Which files have changed since the loop was turned on.
import { hash } from "node:crypto";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import * as Pi from "@earendil-works/pi-coding-agent";
import { Type } from "typebox";
import {
  Count,
  defined,
  Flag,
  isFile,
  isOver,
  joined,
  Loop,
  oneLine,
  orNull,
  type Part,
  type State,
  Text,
} from "../../index.ts";
import { checkpoints } from "../command/options.ts";
import { isProgress, readJson } from "../files.ts";
import { fieldsOf, fromBytes } from "../git/entries.ts";
import { runGit } from "../git/repository.ts";
import { changedSince, type Stamp } from "../git/stamps.ts";
import { chainOf } from "../git/state.ts";
import { WorkingTree } from "../git/working-tree.ts";
import { own } from "../own.ts";
import type { Patch } from "../rounds/state.ts";
import type { Task } from "../tasks.ts";

const NAMED_FILES = 12;

export const CHANGED_FIELDS = {
  stamped: Flag, // The files have been noted as they were at the start.
  changed: orNull(Type.Object({ count: Type.Optional(Count), names: Type.Array(Text) })), // As the loop ends.
};

declare module "../../index.ts" {
  interface State extends Fields<typeof CHANGED_FIELDS> {}
}

/** Outside the project, and kept only until the loop ends. */
function stampsFile({ sessionManager, cwd }: Pi.ExtensionContext): string {
  const name = `${sessionManager.getSessionId()}-${hash("sha1", cwd).slice(0, 8)}`;
  return join(Pi.getAgentDir(), "sessions", "pi-loop-files", name);
}

async function noteStart(loop: Loop, { options, iteration, base }: State): Promise<void> {
  const file = stampsFile(loop.ctx);
  fs.rmSync(file, { force: true });
  // The chain knows better. And a loop that another copy began is past its start.
  if (checkpoints(options) || iteration > base) return;
  const mark = await own(loop, WorkingTree).mark();
  if (!mark) return;
  fs.mkdirSync(dirname(file), { recursive: true });
  fs.writeFileSync(file, JSON.stringify({ head: mark.head, stamps: [...mark.stamps] }), { mode: 0o600 });
}

async function changedFiles({ ctx }: Loop, state: State): Promise<string[] | undefined> {
  const { head, stamps } = readJson<{ head?: string; stamps?: [string, Stamp][] }>(stampsFile(ctx)) ?? {};
  if (stamps) return (await changedSince(ctx, { head, stamps: new Map(stamps) })).map(({ path }) => path);
  if (!state.firstCommit || state.unsaved || state.row?.unguarded) return undefined;
  const diff = await runGit(
    ["diff-tree", "-r", "-z", "--name-only", state.firstCommit, chainOf(state), "--"],
    ctx,
  );
  return fieldsOf(diff)
    .map(fromBytes)
    .filter((path) => !isProgress(path));
}

/** A report is no guard: if either fails, the ending only says less. */
export const CHANGED_TASKS = {
  noteStart: {
    due: ({ stamped }, { ending }) => !stamped && !ending,
    async run(loop, state): Promise<Patch> {
      await noteStart(loop, state).catch(() => {});
      return { stamped: true };
    },
  },
  listChanged: {
    due: ({ changed, outcome, iteration, base }, { ending, answering, trouble }) =>
      ending &&
      ending !== "paused" &&
      !changed &&
      iteration > base &&
      !answering &&
      !trouble &&
      !outcome?.tools &&
      !isOver(outcome),
    async run(loop, state): Promise<Patch> {
      const paths = await changedFiles(loop, state).catch(() => undefined);
      return {
        changed: defined({ count: paths?.length, names: paths?.toSorted().slice(0, NAMED_FILES) ?? [] }),
      };
    },
  },
} satisfies Record<string, Task>;

export function forgetStart({ ctx }: Loop): void {
  if (isFile(stampsFile(ctx))) fs.rmSync(stampsFile(ctx));
}

export function changedLine({ changed }: State): Part {
  if (changed?.count === undefined) return undefined;
  const { count, names } = changed;
  if (count === 0) return "No file has changed.";
  const more = count - names.length;
  return `Changed: ${joined(", ", ...names.map((name) => oneLine(name)), more > 0 && `and ${more} more`)}`;
}
