// What is stored of the check, the scores, claims and the reviewer.
import { Type } from "typebox";
import {
  Count,
  field,
  type Fields,
  Flag,
  orNull,
  Real,
  type State,
  type StateOf,
  Text,
} from "../../index.ts";
import { Fate } from "../rounds/state.ts";

export const Reading = Type.Object({ passed: Flag, score: Type.Optional(Real) });

const CheckRun = Type.Object({
  at: Count,
  ms: Count,
  again: Type.Optional(Flag), // The run followed no round, and only refreshed the result.
  pending: Type.Optional(Flag), // The round that it checked has yet to be kept or taken back.
  change: Type.Optional(Real), // By how much the score has changed.
  fate: Type.Optional(Fate),
});
const LatestResult = Type.Object({ round: Count, passed: Flag, status: Text, score: Type.Optional(Real) });
const Best = Type.Object({ score: Real, round: Count });
const Boxes = Type.Object({ all: Count, ticked: Count });
/** A Markdown file's hash and boxes. `start` leaves out the model's changes, and `now` is as the loop last saw it. */
const ListRecord = Type.Object({ content: Text, start: Boxes, now: Boxes, wasTicked: Flag });
const Trial = Type.Object({
  key: Text, // A hash of the files that it was made on.
  paths: Type.Array(Text), // The changes that it left out.
  doubt: Text, // Empty if the check passed without them.
  tests: Type.Optional(orNull(Count)), // What it then counted.
});
const Challenge = Type.Object({
  last: Count, // The count of doubts when the model was last given them.
  fewest: Count, // The lowest such count.
  tries: Count, // Challenges since then that did not lower the count.
  changed: Flag, // A file has changed since the model was last given the doubts.
});

export const VERIFY_FIELDS = {
  // The check
  check: field(orNull(LatestResult), "check"), // A run that follows no round renews only `passed` and `status`.
  output: field(Text, "check"), // What the latest run printed.
  checked: field(orNull(CheckRun), "command"), // When the latest run was. Without it, the check is due.
  /** The result for the files without a round that is not kept, while `check` is still that round's. */
  standing: field(orNull(Type.Object({ passed: Flag, status: Text, output: Text })), "check"),
  unchecked: field(Type.Enum(["", "round", "answer"]), "start"), // Where tools have run since the last check.
  checkIn: field(Count, "start"), // The epoch in which a check began, until a snapshot has shown what it wrote.
  checkIsOver: field(Flag, "start"), // The check of `checkIn` has given its result.
  lastFailure: field(Text, "start", "check"), // The `outputHash` of the latest run, if that failed.
  quoted: field(Text, "start", "check"), // The hash of the failure that an instruction has last quoted.
  quotedIn: field(Count, "start", "check"), // The round of that instruction, until a compaction takes it out of view.
  failures: field(Type.Array(Text), "start", "check"), // The hashes of the failures before it, since the last pass.
  failingFor: field(Count, "start", "check"), // Rounds in a row that ended in a failure which had been seen before.
  copying: field(Flag, "start"), // The model has made a repeated write: it wrote failed code again.

  // Scores
  baseline: field(orNull(Reading), "start", "check"), // The first result since the loop was turned on.
  unit: field(orNull(Text), "check"), // The unit of the first score. All later scores are converted to it.
  figureless: field(Flag, "start", "check"), // The first check passed without the figure that rounds are ranked by.
  scored: field(orNull(Type.Object({ score: Real, passed: Flag })), "check"), // The last result that had a score.
  best: field(orNull(Best), "check"), // Set by a baseline, or as a round is judged.
  green: field(Flag, "check"), // The best version passed. Under --keep-best this is set even without a score.
  remeasure: field(Flag, "ever"), // The best was measured on other files or by another check, until the next baseline.
  takenBackSinceBest: field(Flag, "ever"), // A round has been taken back since the best was measured.
  finalCheckDone: field(Flag, "try", "command"), // The best has been measured again for the ending, or need not be.
  formerBest: field(orNull(Best), "command"), // The best until that last measurement gave another figure.
  flat: field(Count, "start", "check"), // Rounds in a row without a new best.

  // The reviewer
  verdicts: field(Type.Array(Text), "terms"), // The reviewer's last few verdicts.
  reviewedRound: field(Count, "start"), // The round of the latest verdict.
  refusedClaims: field(Count, "start", "terms"), // Claims in a row that the reviewer has not confirmed.

  // Whether the goal is met
  met: field(Flag, "command"), // Set as a round is judged, or by a passing check that follows no round.
  gathered: field(Flag, "start", "terms"), // `defining` and `boxes` have been noted for this goal and check.
  following: field(Flag, "goal", "check"), // `defining` has every file that defines this check, so any other is new.
  defining: field(Type.Record(Text, Text), "goal"), // The user's version of each such file that they have.
  tampered: field(Type.Record(Text, Count), "goal"), // Each such file that differs from that or is new, and since which round.
  tamperedAs: field(Type.Record(Text, Text), "goal"), // The version of each tampered file at the latest look.
  /** The model's last change to a file that no longer has it. If it comes back, as from a stash, it is still the model's. */
  shelved: field(Type.Record(Text, Type.Object({ from: Text, to: Text })), "goal"),
  allowed: field(Type.Array(Text), "goal"), // The tampered files that --allow names.
  trial: field(orNull(Trial), "goal", "check"), // The latest run of the check with the user's versions.
  claimStands: field(Flag, "goal", "terms"), // The last round's claim is held up by changed tests, which the user may allow.
  boxes: field(Type.Record(Text, ListRecord), "goal"), // Each Markdown file that the goal names or leads to.
  changedOtherFiles: field(Flag, "goal"), // An earlier start on this goal has changed more than those Markdown files.
  headAtGoal: field(Text, "goal"), // HEAD as work on this goal began.
  headAtEnd: field(orNull(Text), "goal"), // HEAD as the loop last ended. What the user has committed since is theirs.
  tests: field(orNull(Count), "start", "check"), // How many tests the latest run of the check counted.
  testsAtStart: field(orNull(Count), "goal", "check"), // How many the first run counted.
  testsCounted: field(Flag, "goal", "check"), // That first run has been made, even if it gave no count.
  doubts: field(Type.Array(Text), "start"), // The doubts about the latest pass or claim, as sentences.
  doubtCount: field(Count, "start"), // How many files, boxes and other things those sentences are about.
  challenge: field(orNull(Challenge), "start", "terms"), // Set once the model has been given doubts.
  endsInDoubt: field(Flag, "command"), // Further challenges would not help, so the loop ends.
};

/** What the tasks of this folder find out about a round. */
export const VERIFY_FINDINGS = {
  passed: Flag,
  timedOut: Flag,
  score: Real,
  best: Flag, // The score is a new best.
  dropped: Flag, // The score is worse than the last one.
  sameFailure: Flag, // The check fails as it did before the round.
  oldFailure: Flag, // The check fails as it did a few rounds ago.
  mended: Flag, // The round has turned the check green.
  tried: Flag, // The state's `trial` is about this round.
  doubted: Flag, // The round's pass or claim leaves a doubt.
  verdict: Text,
  reviewCost: Real,
};

declare module "../../index.ts" {
  interface State extends StateOf<typeof VERIFY_FIELDS> {}
}
declare module "../rounds/state.ts" {
  interface Findings extends Partial<Fields<typeof VERIFY_FINDINGS>> {}
}

export interface CheckResult {
  passed: boolean;
  status: string;
  output: string;
  failure?: string; // Its `outputHash`.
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

/** Whether the latest round has ended in a pass or a claim that left doubts. */
export const isChallenged = ({ hints }: State): boolean => hints.includes("doubts");
