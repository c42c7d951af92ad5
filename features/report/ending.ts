// What the user is told as the loop ends, on one screen: what happened, what needs them, what has changed, the model's
// account, and the next command.
import { basename } from "node:path";
import * as Pi from "@earendil-works/pi-coding-agent";
import {
  type End,
  type Ending,
  joinTruthy,
  Loop,
  type MaybeText,
  oneLine,
  PI_PRINT,
  type State,
  troubleOf,
} from "../../index.ts";
import { gitEnding, restoreCommand } from "../git/words.ts";
import { ENDINGS, exitCode, reasonFor } from "../limits/endings.ts";
import { usedSoFar } from "../limits/limits.ts";
import { endsWhenMet } from "../options/table.ts";
import type { FileGroup } from "../policy/changes.ts";
import { Messages } from "../remote/messages.ts";
import type { Totals } from "../rounds/ledger.ts";
import { Headless } from "../runtime/headless.ts";
import { announce, fits, notifyUser, type Screen, screenNow, withSummary } from "../runtime/notices.ts";
import { Tasks } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";
import { LONGEST_REPORT, shellWord, someOf } from "../util/text.ts";
import { checkEnding, scoreTotals } from "../verify/report.ts";
import { acceptCommand } from "../verify/trial.ts";
import { type Account, accountLines, accountOf, beforeLastReply, reasonLine } from "./account.ts";
import { RESULT_ENTRY, resultOf } from "./result.ts";

/** How many items, or lines, each part of an ending may have, and what parts them. The first that fits the screen is taken. */
const LAYOUTS = [
  ...[10, 6, 4].map((room) => ({ room, gap: "\n\n" })),
  ...[4, 3, 2, 1].map((room) => ({ room, gap: "\n" })),
];
/** The screen that an ending has to fit where there is no terminal. */
const LOG_HEIGHT = 24;

export function reportEnding(loop: Loop, { ending, state, detail }: End): void {
  const { store } = loop;
  const details: Partial<Record<Ending, MaybeText>> = {
    unreachable: state.failure?.text,
    storage: troubleOf(loop),
  };
  const more = joinTruthy(
    "\n",
    details[ending],
    service(loop, Tasks).fault?.text,
    service(loop, Messages).undelivered(),
    detail,
  );
  if (ending !== "paused") store.append(RESULT_ENTRY, resultOf(state, ending, store.log, Date.now()));
  const [code, account] = [exitCode(ending, state.options), accountOf(loop, state)];
  service(loop, Headless).loopEnded(code, beforeLastReply(state, account));
  const text = fitted(loop, { ending, state, detail: more }, account, screenNow());
  announce(loop, text, store.fault || code !== 0 ? "warning" : "info", { ending: ending !== "paused" });
  if (ending !== "asked" && ending !== "paused") notifyUser(loop, "ended", text);
}

function fitted(loop: Loop, end: End, account: Account, { width, height }: Screen): string {
  const { ending, state, detail } = end;
  const { totals } = loop.store.log;
  const next = nextCommand(loop.ctx, state, ending);
  const [first, last] = ending === "blocked" ? [next, undefined] : [undefined, next];
  const sections = (room: number): MaybeText[][] => [
    [
      headline(end),
      first,
      ending !== "blocked" && blockLine(state),
      figuresLine(state, totals),
      unfinishedLine(state),
    ],
    [
      detail,
      ...checkEnding(state, ending, room),
      reasonLine(state, account, room * width),
      ...gitEnding(state, room),
      processLine(state, room),
    ],
    [...changeLines(state, loop.ctx.cwd, room), ...undoneLines(totals, room)],
    accountLines(account, state, totals, room, width),
    [last],
  ];
  const texts = LAYOUTS.map(({ room, gap }) =>
    joinTruthy(gap, ...sections(room).map((lines) => joinTruthy("\n", ...lines))),
  );
  const screen = { width, height: Math.min(height, LOG_HEIGHT) };
  return (
    texts.find((text) => fits(text, screen)) ??
    withSummary(texts.at(-1) ?? "", headline(end), { width, height })
  );
}

function headline({ ending, state }: End): string {
  const { changes, changedOtherFiles, iteration, base, needs, options } = state;
  if (ending === "paused") return "The loop is paused. /loop goes on.";
  if (ending === "blocked")
    return `The loop is off, and needs you: ${needs || "the model has not said for what."}`;
  const files = changes?.files;
  const isEmpty =
    files && files.work.count + files.unknown.count === 0 && !changedOtherFiles && iteration > base;
  return `The loop is off: ${reasonFor(ending, options)}${ending === "done" && isEmpty ? ", and the model has changed no file" : ""}.`;
}

const blockLine = ({ needs }: State): MaybeText => needs && `The model is blocked: ${needs}`;

function figuresLine(state: State, totals: Totals): MaybeText {
  return state.row && joinTruthy("; ", usedSoFar(state, totals), scoreTotals(state));
}

function unfinishedLine({ row, base }: State): MaybeText {
  if (!row?.unfinished || row.round <= base) return undefined;
  return `Round ${row.round} was cut short, so its work is unfinished${row.fate === "back" ? " and was taken back" : ""}.`;
}

function processLine({ changes }: State, room: number): MaybeText {
  const all = changes?.processes ?? [];
  // The ids of all are given, as those are what it takes to end them.
  const named = [...Map.groupBy(all, ({ command }) => command)].map(
    ([command, same], i) => `${same.map(({ pid }) => pid).join(" ")}${i < room ? ` (${command})` : ""}`,
  );
  return (
    all.length > 0 &&
    `Processes that the model started still run: ${oneLine(named.join(", "), LONGEST_REPORT)}`
  );
}

function changeLines(
  { changes, allowed, iteration, base, met }: State,
  cwd: string,
  room: number,
): MaybeText[] {
  const { work, users, unknown } = changes?.files ?? {};
  const names = (group?: FileGroup): MaybeText =>
    group?.count &&
    someOf(
      group.first.map(({ path, lines, shared }) =>
        joinTruthy(
          " ",
          oneLine(path),
          lines?.added && `+${lines.added}`,
          lines?.removed && `-${lines.removed}`,
          shared && "(with your edits)",
        ),
      ),
      2 * room,
      group.count,
    );
  const unseen = changes?.withGit
    ? "what git ignores"
    : `hidden folders, node_modules and what is outside ${basename(cwd)}/`;
  const isEmpty = work && !work.count && !users?.count && !unknown?.count && iteration > base && !met;
  return [
    names(work) && `Changed: ${names(work)}`,
    isEmpty && `No file has changed, leaving aside ${unseen}.`,
    allowed.length > 0 && `Changed under --allow: ${someOf(allowed, 2 * room)}`,
    names(users) && `Changed by you: ${names(users)}`,
    names(unknown) && `Changed by you or by the model, the loop cannot tell which: ${names(unknown)}`,
  ];
}

/** Files that no call of the model's has named come first: they may be edits that the user saved during a call. */
function undoneLines({ rows, answersPutBack }: Totals, room: number): MaybeText[] {
  const putBack = [...rows.flatMap((row) => row.putBack ?? []), ...answersPutBack].flatMap((list) =>
    list.split(", "),
  );
  const all = rows.toReversed().flatMap(({ undone }) =>
    (undone?.paths ?? []).map((path, i) => ({
      path,
      commit: undone?.commit,
      isNamed: i >= (undone?.unnamed ?? 0),
    })),
  );
  const files = all.toSorted((a, b) => Number(a.isNamed) - Number(b.isNamed));
  const [first, paths] = [files[0], [...new Set(files.map(({ path }) => path))]];
  const others =
    files.some(({ commit }) => commit !== first?.commit) && " (/loop status all has each round's commit)";
  return [
    putBack.length > 0 && `Protected, and put back: ${someOf([...new Set(putBack)], 2 * room)}`,
    first &&
      `Taken back: ${someOf(paths, 2 * room)}. To restore one${others || ""}:\n  ${restoreCommand(first.commit ?? "", first.path)}`,
  ];
}

/** The one command that the ending suggests. An ending that leaves the loop to be resumed has its own. */
function nextCommand({ hasUI }: Pi.ExtensionContext, state: State, ending: Ending): MaybeText {
  const { changes, firstCommit, needs, options, met, allowed } = state;
  const typed = (command: string): string =>
    hasUI ? command : `${PI_PRINT} --continue ${shellWord(command)}`;
  if (ENDINGS[ending].leaves) return undefined;
  const [accept, shownBy] = [acceptCommand(state), changes?.shownBy];
  const count = changes?.files && changes.files.work.count + changes.files.unknown.count + allowed.length;
  if (accept)
    return joinTruthy(
      "\n",
      shownBy && `To read those changes: ${shownBy}`,
      `Next, to accept them: ${typed(accept)}`,
    );
  if (needs && !met) return `Next, once that is resolved: ${typed("/loop")}`;
  const read = shownBy
    ? `Next, to read the work: ${shownBy}`
    : `Next, to see the rounds: ${typed("/loop status")}`;
  if (ending === "doubts") return read;
  if (firstCommit && count !== 0) return `Next, to make a branch of the work: ${typed("/loop-branch")}`;
  if (!met && (endsWhenMet(options) || !count)) return `Next, to go on: ${typed("/loop")}`;
  return count ? read : `Next, to see the rounds: ${typed("/loop status")}`;
}
