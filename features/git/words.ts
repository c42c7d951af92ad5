// What the model and the user are told of checkpoints and take-backs.
import { type HintRow, joinTruthy, type MaybeText, oneLine, type State } from "../../index.ts";
import { takesCheckpoints } from "../options/table.ts";
import { fromBytes } from "../util/git.ts";
import { listed, shellWord, someOf } from "../util/text.ts";
import { chainOf, REMEMBERED_PATHS } from "./state.ts";

const heldNames = ({ strays }: State): string => listed(Object.keys(strays).map(fromBytes));

function takenBackHint({ row }: State): MaybeText {
  if (!row) return undefined;
  const result = joinTruthy(
    " and ",
    !row.passed && "failed the check",
    row.score !== undefined && `scored ${row.score}`,
  );
  return `Round ${row.round} changed ${row.names} ("${row.report}") and ${result || "gave no score"}. That attempt is no better than the best, so it was taken back: the files are as they were before it. Try something else.`;
}

export const GIT_HINTS = {
  takenBack: { says: takenBackHint, when: (_round, { row }) => row?.fate === "back" },
  left: {
    says: ({ row }) => `Only this could not be taken back, and is as you left it: ${row?.left}`,
    when: ({ left, files }) => left && files,
  },
  strayed: {
    says: (state) =>
      `HEAD or the index still holds the version of ${heldNames(state)} that was taken back. Do not restore it from there, and do not commit attempts.`,
    when: ({ strayed }) => strayed,
  },
  rewritten: {
    says: ({ row, check }) =>
      joinTruthy(
        " ",
        "The last round only made the edits of an earlier one again, and changed no file.",
        row?.passed === false &&
          check?.passed === false &&
          "The check fails with that content, so try another approach.",
      ),
    when: ({ sameEdits, files, putBack }) => sameEdits && files === 0 && !putBack,
  },
  putBack: {
    says: ({ row }) => `You changed protected paths, which were put back: ${row?.putBack}. Leave them alone.`,
    when: (round) => Boolean(round.putBack),
  },
} satisfies Record<string, HintRow>;

declare module "../../index.ts" {
  interface Hints {
    git: keyof typeof GIT_HINTS;
  }
}

/** A round that `isAsked` a question need not change anything, and is not told to. */
export function gitAdvice(
  { options, lostIn, iteration, best, answerPutBack }: State,
  isAsked: boolean,
): MaybeText {
  const loses = best ? "is no better than the best" : "makes a passing check fail";
  return joinTruthy(
    "\n\n",
    options.protect && `Do not change these paths: ${options.protect}`,
    answerPutBack?.round === iteration &&
      `What your answer did to them was put back: ${answerPutBack.names}.`,
    !isAsked &&
      takesCheckpoints(options) &&
      `Make ${options["keep-best"] ? "one attempt, then end your turn, even if the goal says never to stop" : "one coherent change, then end your turn"}: each round becomes a commit. Open your report with one line on what you changed, for its subject.`,
    options["keep-best"] && `The loop measures a round when it ends. One that ${loses} is taken back.`,
    lostIn > 0 &&
      lostIn === iteration &&
      "This is a fresh checkout: your earlier edits are gone. Look at the files before you go on.",
  );
}

export function gitCommands(state: State): MaybeText {
  const chain = chainOf(state);
  return (
    state.firstCommit &&
    `/loop-branch makes a branch of the work. To see each round, and all changes:
  git log --stat ${chain}
  git diff ${state.firstCommit.slice(0, 10)} ${chain}`
  );
}

export function restoreCommand(commit: string, path?: string): string {
  return `git restore --source=${commit} -- ${path ? shellWord(path) : "FILE"}`;
}

export function uncoveredLine([path, why]: [string, string]): string {
  return `Checkpoints do not cover ${oneLine(fromBytes(path))}: ${why}.`;
}

export function lostText(paths: string[], most = REMEMBERED_PATHS): string {
  return `what git ignores and no checkpoint holds, so it is lost: ${someOf(paths.map(fromBytes), most)}`;
}

export function gitEnding(state: State, room: number): MaybeText[] {
  const { options, row, uncovered, bestCommit } = state;
  const unranked = options["keep-best"] && row?.files && !row.fate && !row.unguarded;
  return [
    row?.unguarded &&
      `Round ${row.round} could not be guarded, so its work may still be in the files, protected ones too.`,
    unranked && `The files are as round ${row.round} left them, which may not be the best version.`,
    unranked &&
      bestCommit &&
      `To get a file as it was in the best version: ${restoreCommand(bestCommit.slice(0, 10))}`,
    state.lost.length > 0 && `Rounds have deleted ${lostText(state.lost, 4 * room)}`,
    // Paths with one cause share a line.
    ...[...Map.groupBy(Object.keys(uncovered), (path) => uncovered[path] ?? "")].map(([why, paths]) =>
      uncoveredLine([someOf(paths, 2 * room), why]),
    ),
    heldNames(state) &&
      `HEAD or the index holds a version of ${heldNames(state)} that the loop has undone in the files. If it is yours, git restore brings it back. Compare the two before you commit or push: git diff HEAD`,
  ];
}
