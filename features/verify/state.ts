// What is stored of the check, the scores, claims and the reviewer.
import { Type } from "typebox";
import { Count, type Fields, Flag, orNull, Real, type State, Text } from "../../index.ts";
import { Fate, type Patch } from "../rounds/state.ts";

export const Reading = Type.Object({ passed: Flag, score: Type.Optional(Real) });

const CheckRun = Type.Object({
  at: Count,
  ms: Count,
  again: Type.Optional(Flag), // It was no round's.
  pending: Type.Optional(Flag), // Its round has yet to meet its fate.
  change: Type.Optional(Real), // Of the score.
  fate: Type.Optional(Fate),
});

const Boxes = Type.Object({ all: Count, ticked: Count });
/** `start` leaves out the model's changes, and `now` is as the loop last saw the file. */
const ListRecord = Type.Object({ content: Text, start: Boxes, now: Boxes, wasTicked: Flag });

export const VERIFY_FIELDS = {
  /** The latest result. A re-check renews its verdict, but not its round and score. */
  check: orNull(Type.Object({ round: Count, passed: Flag, status: Text, score: Type.Optional(Real) })),
  output: Text, // What the latest run printed.
  checked: orNull(CheckRun), // That run. `/loop` clears it, to have another.
  /** The result for the files without the attempt, from its check until it is kept or the next re-check. */
  standing: orNull(Type.Object({ passed: Flag, status: Text, output: Text })),
  baseline: orNull(Reading), // The first result since the loop was turned on.
  unit: orNull(Text), // That of the first score. All later ones are converted to it.
  figureless: Flag, // The first check passed without the figure that attempts are to be ranked by.
  scored: orNull(Type.Object({ score: Real, passed: Flag })), // The last result that had a score.
  best: orNull(Type.Object({ score: Real, round: Count })), // Set as a round is judged, or by a baseline.
  takenBackSinceBest: Flag, // A round has been taken back since the best was measured.
  finalCheckDone: Flag, // The best has been measured again for the coming ending, or is not to be.
  formerBest: orNull(Type.Object({ score: Real, round: Count })), // The best until that measurement gave another figure.
  green: Flag, // The best version passed. Set with `best`, and for attempts also without a score.
  remeasure: Flag, // The best is not that of these files and this check. The next baseline clears it.
  lastFailure: Text, // The `gistOf` of the latest run, if it was red.
  failures: Type.Array(Text), // Those of the runs before it, since the check last passed.
  failingFor: Count, // Rounds in a row that ended in a failure that was known.
  copying: Flag, // The model has written failed code again.
  flat: Count, // Rounds in a row without a new best.
  verdicts: Type.Array(Text), // The reviewer's last few.
  reviewedRound: Count, // The round of the latest.
  met: Flag, // Set as a round is judged, or by a passing check with no round.
  unchecked: Type.Enum(["", "round", "answer"]), // In which of these tools have run since the last check.
  checkIn: Count, // The calm in which a check last began, until the files have been looked at again.
  checkIsOver: Flag, // That run of the check has given its result.

  gathered: Flag, // The next two are those of this goal and check.
  defining: Type.Record(Text, Text), // A hash of each file that defines the check, as the user left it.
  tampered: Type.Record(Text, Count), // The round in which the model changed one of those, until that is undone.
  tamperedAs: Type.Record(Text, Text), // The hash of each such file when the loop last looked.
  tamperedBefore: Type.Record(Text, Text), // The same as the round began. A take-back brings those versions back.
  boxes: Type.Record(Text, ListRecord), // Each Markdown file that the goal stands on.
  changedOtherFiles: Flag, // An earlier start on this goal has changed more than those.
  headAtGoal: Text, // HEAD as work on this goal began.
  headAtEnd: orNull(Text), // HEAD as the loop last ended. What the user has committed since is theirs.
  tests: orNull(Count), // How many the latest run of the check counted.
  testsAtStart: orNull(Count),
  testsCounted: Flag, // `testsAtStart` has been taken, even if the output gave no count.
  doubts: Type.Array(Text), // Those of the latest pass or claim.
  doubtCount: Count, // How many files, boxes and other things they are about.
  /** That count as the model was last given its doubts, the lowest so far, the tries used, and whether a file has changed since. */
  challenge: orNull(Type.Object({ last: Count, fewest: Count, tries: Count, changed: Flag })),
  endsInDoubt: Flag, // Further challenges would not help.
  refusedClaims: Count, // Claims in a row that the reviewer has not confirmed.
};

export const VERIFY_FINDINGS = {
  passed: Flag,
  timedOut: Flag,
  score: Real,
  best: Flag, // It is a new best.
  dropped: Flag, // It is worse than the last.
  sameFailure: Flag, // The check fails as it did before the round.
  oldFailure: Flag, // It fails as it did a few rounds ago.
  mended: Flag, // It has turned the check green.
  trial: Type.Object({ doubt: Text, tests: Type.Optional(Count) }), // How the check did with its files as the user left them.
  doubted: Flag, // Its pass or claim leaves doubt.
  verdict: Text,
  reviewCost: Real,
};

declare module "../../index.ts" {
  interface State extends Fields<typeof VERIFY_FIELDS> {}
}
declare module "../rounds/state.ts" {
  interface Findings extends Partial<Fields<typeof VERIFY_FINDINGS>> {}
}

/** Those that a new start keeps. */
export const LASTING_RESULTS = [
  "check",
  "output",
  "standing",
  "unit",
  "scored",
  "best",
  "green",
  "takenBackSinceBest",
  "remeasure",
  "verdicts",
  "defining",
  "tampered",
  "tamperedAs",
  "boxes",
  "changedOtherFiles",
  "headAtGoal",
  "headAtEnd",
  "testsAtStart",
  "testsCounted",
] as const;

/** Results belong to one check and one way to score. */
export const NO_RESULTS = {
  check: null,
  output: "",
  standing: null,
  baseline: null,
  unit: null,
  figureless: false,
  scored: null,
  best: null,
  green: false,
  lastFailure: "",
  failures: [],
  failingFor: 0,
  flat: 0,
  tests: null,
  testsAtStart: null,
  testsCounted: false,
};

export const NO_DOUBTS = {
  defining: {},
  tampered: {},
  tamperedAs: {},
  boxes: {},
  changedOtherFiles: false,
  headAtGoal: "",
  headAtEnd: null,
  testsAtStart: null,
  testsCounted: false,
};

/** For whoever finds that the files have changed under the best. */
export const REMEASURE: Patch = { remeasure: true };

export interface CheckResult {
  passed: boolean;
  status: string;
  output: string;
  failure?: string; // Its `gistOf`.
  tests?: number;
  score?: number;
  /** The score's unit, and the line that gave it. */
  unit?: string;
  line?: string;
  warning?: string;
}

export const LATE_CHECK = "--check-timeout allows it more time";
export const isTimedOut = ({ status }: { status: string }): boolean => status.startsWith("timed out");

/** The latest result for the files that the loop has not taken back. */
export function currentResult({ standing, check, output }: State): State["standing"] {
  return standing ?? (check && { ...check, output });
}
