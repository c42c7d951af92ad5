// Which files have changed since the loop was turned on.
import { basename, resolve } from "node:path";
import { Type } from "typebox";
import {
  Count,
  defined,
  field,
  Flag,
  isFile,
  isOver,
  joinTruthy,
  Loop,
  type MaybeText,
  oneLine,
  orNull,
  type State,
  Text,
  WINDOWS,
} from "../../index.ts";
import { fieldsOf, fromBytes, toBytes } from "../git/entries.ts";
import { runGit } from "../git/repository.ts";
import { changedSinceStart, forgetStart, markAtStart, storeStart } from "../git/since-start.ts";
import { type ChangedFile, gitStatus } from "../git/stamps.ts";
import { chainOf } from "../git/state.ts";
import { WorkingTree } from "../git/working-tree.ts";
import { endsWhenMet, takesCheckpoints } from "../options/table.ts";
import type { Patch } from "../rounds/state.ts";
import type { Task } from "../runtime/tasks.ts";
import { isProgress, withSlashes } from "../util/files.ts";
import { service } from "../util/service.ts";
import { shellWord } from "../util/text.ts";
import { CheckFiles } from "../verify/check-files.ts";

const NAMED_FILES = 12;

const Changed = Type.Object({
  count: Type.Optional(Count),
  names: Type.Array(Text),
  shownBy: Type.Optional(Text),
});

export const CHANGED_FIELDS = {
  stamped: field(Flag, "start"), // The files have been noted as they were at the start.
  /** For the ending: how many files have changed, the first names, and a shell command that shows the work. */
  changed: field(orNull(Changed), "try", "command"),
};

declare module "../../index.ts" {
  interface State extends StateOf<typeof CHANGED_FIELDS> {}
}

async function noteStart(loop: Loop, { options, iteration, base }: State): Promise<void> {
  forgetStart(loop.ctx);
  // A loop that another copy began is past its start. With checkpoints, only the doubts need this.
  if (iteration > base || (takesCheckpoints(options) && !endsWhenMet(options))) return;
  const mark = await service(loop, WorkingTree).mark();
  if (mark) storeStart(loop.ctx, mark);
}

async function changedInChain({ ctx }: Loop, state: State): Promise<string[] | undefined> {
  if (state.unsaved || state.row?.unguarded) return undefined;
  const diff = await runGit(
    ["diff-tree", "-r", "-z", "--name-only", state.firstCommit, chainOf(state), "--"],
    ctx,
  );
  return fieldsOf(diff)
    .map(fromBytes)
    .filter((path) => !isProgress(path));
}

/** `git diff` shows no untracked file, so those are named by a second command. */
function workCommand(files: ChangedFile[], since: string, head: string): string {
  const diff = since && (files.length === 0 || files.some(({ untracked }) => !untracked));
  const names = !since || files.some(({ untracked }) => untracked);
  return joinTruthy(
    " && ",
    diff && `git diff ${since === head ? "HEAD" : since.slice(0, 10)}`,
    names && "git status --short -uall",
  );
}

/** Shows the model's changes to the files that define the check. Git can do that only for files that it has. */
async function doubtedCommand(
  loop: Loop,
  { tampered, defining, headAtGoal }: State,
  inGit: boolean,
): Promise<MaybeText> {
  const paths = Object.keys(tampered).slice(0, NAMED_FILES);
  const listing = (...args: string[]): Promise<string[]> =>
    runGit([...args, "--", ...paths], loop.ctx).then(fieldsOf, () => []);
  const [then, now] = [
    await listing("ls-tree", "-z", "--name-only", headAtGoal),
    await listing("ls-files", "-z"),
  ];
  const isThere = (path: string): boolean => isFile(resolve(loop.ctx.cwd, path));
  const path = paths.find(
    (each) => !then.includes(toBytes(each)) || (isThere(each) && !now.includes(toBytes(each))),
  );
  if (!path) return `git diff ${headAtGoal.slice(0, 10)} -- ${paths.map(shellWord).join(" ")}`;
  const original = service(loop, CheckFiles).originals.find(defining[path]);
  const current = isThere(path) ? shellWord(path) : "/dev/null";
  // Windows has no `diff`, but its bash comes with git.
  const compare = inGit || WINDOWS ? "git diff --no-index" : "diff -u";
  return original && `${compare} ${shellWord(withSlashes(original))} ${current}`;
}

async function listChanged(loop: Loop, state: State): Promise<Patch> {
  const { ctx } = loop;
  const [files, status] = [await changedSinceStart(ctx), await gitStatus(ctx)];
  const fromStart = state.firstCommit && (!files || takesCheckpoints(state.options));
  const paths = fromStart ? await changedInChain(loop, state) : files?.map(({ path }) => path);
  const since = (state.endsInDoubt && state.headAtGoal) || (markAtStart(ctx)?.head ?? "");
  const doubted =
    state.endsInDoubt &&
    Object.keys(state.tampered).length > 0 &&
    (await doubtedCommand(loop, state, Boolean(status)));
  const shownBy = doubted || (status && workCommand(files ?? [], since, status.head));
  const changed = defined({
    count: paths?.length,
    names: paths?.toSorted().slice(0, NAMED_FILES) ?? [],
    shownBy,
  });
  if (!state.gathered) return { changed };
  const others = files?.some(({ path }) => !Object.hasOwn(state.boxes, path));
  return {
    changed,
    headAtEnd: status?.head ?? "",
    changedOtherFiles: state.changedOtherFiles || Boolean(others),
  };
}

/** These tasks only serve the ending's report. If one fails, the loop goes on, and the ending says less. */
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
    run: (loop, state) => listChanged(loop, state).catch(() => ({ changed: { names: [] } })),
  },
} satisfies Record<string, Task>;

export function changedLine({ changed }: State, cwd: string): MaybeText {
  if (changed?.count === undefined) return undefined;
  const { count, names } = changed;
  if (count === 0) {
    const unseen = changed.shownBy ? "what git ignores and submodules" : "hidden folders and node_modules";
    return `No file has changed in ${basename(cwd)}/, leaving aside ${unseen}.`;
  }
  const more = count - names.length;
  return `Changed: ${joinTruthy(", ", ...names.map((name) => oneLine(name)), more > 0 && `and ${more} more`)}`;
}
