// What the model and the user are told of checkpoints and take-backs.
import { type HintRow, joinTruthy, type MaybeText, oneLine, type State } from "../../index.ts";
import { takesCheckpoints } from "../options/table.ts";
import { listed } from "../util/text.ts";
import { fromBytes } from "./entries.ts";
import { chainOf, REMEMBERED_PATHS } from "./state.ts";

const heldNames = ({ strays }: State): string => listed(Object.keys(strays).map(fromBytes));

function takenBackHint({ row, options }: State): MaybeText {
  if (!row) return undefined;
  const result = joinTruthy(
    " and ",
    !row.passed && "failed the check",
    row.score !== undefined && `scored ${row.score}`,
  );
  const margin = options.noise ? ` (a gain under ${options.noise} counts as noise)` : "";
  return `Round ${row.round} changed ${row.names} ("${row.report}") and ${result || "gave no score"}. That attempt is no better than the best${margin}, so it was taken back: the files are as they were before it. Try something else.`;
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

export function gitAdvice({ options, lostIn, iteration, best, answerPutBack }: State): MaybeText {
  const loses = best ? "is no better than the best" : "makes a passing check fail";
  return joinTruthy(
    "\n\n",
    options.protect && `Do not change these paths: ${options.protect}`,
    answerPutBack?.round === iteration &&
      `What your answer did to them was put back: ${answerPutBack.names}.`,
    takesCheckpoints(options) &&
      "Make one coherent change, then end your turn: each round becomes a commit. Open your report with one line on what you changed, for its subject.",
    options["keep-best"] &&
      `Make one attempt, then end your turn, even if the goal says never to stop: only then does the loop measure it. A round that ${loses} is taken back.`,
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

export function uncoveredLine([path, why]: [string, string]): string {
  return `Checkpoints do not cover ${oneLine(fromBytes(path))}: ${why}.`;
}

export function lostText(paths: string[]): string {
  const more = paths.length - REMEMBERED_PATHS;
  const names = paths.slice(0, REMEMBERED_PATHS).map((path) => oneLine(fromBytes(path)));
  return `what git ignores and no checkpoint holds, so it is lost: ${joinTruthy(", ", ...names, more > 0 && `and ${more} more`)}`;
}

export function usersEditsLine({ usersEdits }: State): MaybeText {
  return (
    usersEdits.length > 0 &&
    `Changed outside the model's tool calls, and so taken for your own edits: ${usersEdits.map((path) => oneLine(path)).join(", ")}. These are protected or define the check. If you did not change them, a background process did.`
  );
}

export function gitEnding(state: State): MaybeText[] {
  const { options, row, uncovered, bestCommit } = state;
  const unranked = options["keep-best"] && row?.files && !row.fate && !row.unguarded;
  return [
    row?.unguarded &&
      `Round ${row.round} could not be guarded, so its work may still be in the files, protected ones too.`,
    unranked && `The files are as round ${row.round} left them, which may not be the best version.`,
    unranked &&
      bestCommit &&
      `To get a file as it was in the best version: git restore --source=${bestCommit.slice(0, 10)} :/FILE`,
    state.lost.length > 0 && `Rounds have deleted ${lostText(state.lost)}`,
    ...Object.entries(uncovered).map(uncoveredLine),
    heldNames(state) &&
      `HEAD or the index holds a version of ${heldNames(state)} that the loop has undone in the files. If it is yours, git restore brings it back. Compare the two before you commit or push: git diff HEAD`,
  ];
}
