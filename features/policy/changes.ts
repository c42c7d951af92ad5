// What the ending says has changed since the loop was turned on, and the commands that show it.
import { resolve } from "node:path";
import { type Static, Type } from "typebox";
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
  type StateOf,
  Text,
  WINDOWS,
} from "../../index.ts";
import { modelsProcesses } from "../changes/processes.ts";
import { ChangeRecord, type FileChange, isWork } from "../changes/record.ts";
import type { Author } from "../changes/state.ts";
import { hasSnapshots } from "../git/state.ts";
import { countsFiles } from "../options/table.ts";
import type { Patch } from "../rounds/state.ts";
import type { Task } from "../runtime/tasks.ts";
import { withSlashes } from "../util/files.ts";
import { fieldsOf, runGit, toBytes } from "../util/git.ts";
import { service } from "../util/service.ts";
import { shellWord, SUBJECT } from "../util/text.ts";
import { Originals } from "../verify/originals.ts";
import { acceptCommand } from "../verify/trial.ts";

/** The most files of one author, or paths in one command, that are stored for the ending. */
const NAMED_FILES = 12;

const Named = Type.Object({
  path: Text,
  lines: Type.Optional(Type.Object({ added: Count, removed: Count })),
  shared: Type.Optional(Flag), // The user has edited the file too.
});
/** How many files there are, and the first of them. */
const Group = Type.Object({ count: Count, first: Type.Array(Named) });
export type FileGroup = Static<typeof Group>;

const Changes = Type.Object({
  files: Type.Optional(Type.Object({ work: Group, users: Group, unknown: Group })), // Missing if they are not known.
  shownBy: Type.Optional(Text), // A shell command that shows the work or, if there is a doubt about some, that.
  withGit: Type.Optional(Flag),
  processes: Type.Optional(Type.Array(Type.Object({ pid: Count, command: Text }))),
});

export const CHANGES_FIELDS = { changes: field(orNull(Changes), "try", "command") };

declare module "../../index.ts" {
  interface State extends StateOf<typeof CHANGES_FIELDS> {}
}

/** The largest changes come first. Of the user's, those come first that are protected or define the check. */
async function grouped(
  { project }: ChangeRecord,
  state: State,
  files: FileChange[],
): Promise<NonNullable<State["changes"]>["files"]> {
  // Where the loop does not watch the calls, it knows no author, and says none.
  const authorOf = ({ by }: FileChange): Author =>
    countsFiles(state.options) && by.length > 0 && !by.includes("model")
      ? by.includes("unknown")
        ? "unknown"
        : "user"
      : "model";
  const guarded = new Set(
    await project.matching(
      files.map(({ path }) => path),
      state.options.protect,
    ),
  );
  const matters = (file: FileChange): number =>
    Number(
      authorOf(file) !== "model" && (guarded.has(file.path) || Object.hasOwn(state.defining, file.path)),
    );
  const size = ({ lines }: FileChange): number => (lines ? lines.added + lines.removed : 0);
  const sorted = files.toSorted(
    (a, b) => matters(b) - matters(a) || size(b) - size(a) || (a.path < b.path ? -1 : 1),
  );
  const groupOf = (author: Author): FileGroup => {
    const all = sorted.filter((file) => authorOf(file) === author);
    const shared = ({ by }: FileChange): true | undefined =>
      (author === "model" && by.includes("model") && by.includes("user")) || undefined;
    const first = all
      .slice(0, NAMED_FILES)
      .map((file) => defined({ path: file.path, lines: file.lines, shared: shared(file) }));
    return { count: all.length, first };
  };
  return { work: groupOf("model"), users: groupOf("user"), unknown: groupOf("unknown") };
}

/** `git diff` shows no untracked file, so those are named by a second command. */
async function workCommand(
  { project }: ChangeRecord,
  files: FileChange[],
  since: string,
  head: string,
): Promise<string> {
  const untracked = new Set(
    project.counted(await project.listing(["ls-files", "-zo", "--exclude-standard"])),
  );
  const news = files.filter(({ path }) => untracked.has(path)).length;
  return joinTruthy(
    " && ",
    since &&
      (files.length === 0 || news < files.length) &&
      `git diff ${since === head ? "HEAD" : since.slice(0, 10)}`,
    (!since || news > 0) && "git status --short -uall",
  );
}

/** Shows the changes on which the trial has failed. Git can do that only for files that it had, and has. */
async function doubtedCommand(
  loop: Loop,
  { trial, defining, headAtGoal }: State,
  withGit: boolean,
): Promise<MaybeText> {
  const paths = trial?.paths.slice(0, NAMED_FILES) ?? [];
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
  const original = defining[path] ? service(loop, Originals).versions.find(defining[path]) : "/dev/null";
  // Windows has no `diff`, but its bash comes with git.
  const compare = withGit || WINDOWS ? "git diff --no-index" : "diff -u";
  return (
    original &&
    `${compare} ${shellWord(withSlashes(original))} ${isThere(path) ? shellWord(path) : "/dev/null"}`
  );
}

async function listChanges(loop: Loop, state: State): Promise<Patch> {
  const record = service(loop, ChangeRecord);
  if (!hasSnapshots(state)) await record.note(await record.verdict(state));
  const files = await record.sinceStart({ withLines: true });
  const withGit = record.project.trees.length > 0;
  const head = withGit ? (await runGit(["rev-parse", "--revs-only", "HEAD"], loop.ctx)).trim() : "";
  const since = (state.endsInDoubt && state.headAtGoal) || record.headAtStart;
  const shownBy =
    (acceptCommand(state) && (await doubtedCommand(loop, state, withGit))) ||
    (withGit ? await workCommand(record, files ?? [], since, head) : undefined);
  const processes = (await modelsProcesses(loop.ctx)).map(({ pid, command }) => ({
    pid,
    command: oneLine(command, SUBJECT),
  }));
  const changes = defined({
    files: files && (await grouped(record, state, files)),
    shownBy,
    withGit,
    processes,
  });
  if (!state.gathered) return { changes };
  const others = files?.some((file) => isWork(file) && !Object.hasOwn(state.boxes, file.path));
  return { changes, headAtEnd: head, changedOtherFiles: state.changedOtherFiles || Boolean(others) };
}

/** This task only serves the ending. If it fails, the ending says less. */
export const CHANGES_TASKS = {
  listChanges: {
    due: ({ changes, outcome, stamped }, { ending, answering, trouble }) =>
      ending &&
      ending !== "paused" &&
      !changes &&
      stamped &&
      !answering &&
      !trouble &&
      !outcome?.tools &&
      !isOver(outcome),
    run: (loop, state) => listChanges(loop, state).catch(() => ({ changes: {} })),
  },
} satisfies Record<string, Task>;
