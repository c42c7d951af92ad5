import { judgeChallenge } from "../../../features/verify/challenge.ts";
import { countDoubts } from "../../../features/verify/doubts.ts";
import { table } from "../../harness/states.js";

table(
  "the count of tests",
  ([testsAtStart, tests, mustCount, allowed = []]) =>
    countDoubts({ testsAtStart, allowed, defining: { old: "1", new: "" } }, tests, mustCount).join(),
  [
    [[5, 4], "The check's output counts 4 tests, and counted 5 at the start."],
    [[5, 5], ""],
    [[5, 6], ""],
    [[5, null], ""],
    [[5, null, true], "The check's output has no count of tests, and counted 5 at the start."],
    [[null, null, true], ""],
    [[5, 4, false, ["old"]], ""],
    [[5, 4, false, ["new"]], "The check's output counts 4 tests, and counted 5 at the start."],
    [[null, 1], ""],
    [[null, 0], "The check's output counts no test."],
  ],
);

/** Each round is its count of doubts, or "-" for no claim, with a "*" if it changed a file. Gives the round that ends the loop. */
function endsIn(story) {
  let challenge = null;
  for (const [i, round] of story.split(" ").entries()) {
    const doubtCount = Number.parseInt(round);
    const found = { doubted: doubtCount > 0, files: Number(round.endsWith("*")) };
    const after = judgeChallenge({ challenge, found, doubtCount, outcome: {} });
    if (after.endsInDoubt) return i + 1;
    ({ challenge } = after);
  }
  return "never";
}

table("a challenge goes on for as long as it helps", endsIn, [
  ["1* 1", 2],
  ["1* 1* 1* 1* 1*", 4],
  ["5* 4* 3* 2* 1*", "never"],
  ["5* 5* 5* 4* 4* 4* 3*", "never"],
  ["2* -* 2 2", 4],
  ["1* 2* 1* 2* 1* 2* 1*", 6],
]);
