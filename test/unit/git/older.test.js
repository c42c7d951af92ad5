import { roleOfOlderCommit } from "../../../features/git/older.ts";
import { table } from "../../harness/states.js";

table("the role of a commit without a trailer", ([title, ...facts]) => roleOfOlderCommit(title, facts), [
  [["Round 2: Tried", "Check: failed (exit 1)", "To be taken back"], "taken-back"],
  [["Round 2: Tried", "Taken back"], "taken-back"],
  [["Round 2: Tried", "Review: FAIL: it should be taken back"], "round"],
  [["Round 2: The files were put back", "Not checked"], "round"],
  [["Before round 2's protected paths were put back"], "put-back"],
  [["Before round 2 was set aside"], "passing"],
  [["Before round 2"], "files"],
  [["After round 2 was taken back"], "files"],
]);
