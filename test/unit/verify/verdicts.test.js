import { readVerdict } from "../../../features/verify/verdicts.ts";
import { table } from "../../harness/states.js";
import replies from "../../fixtures/replies.json" with { type: "json" };

table("a verdict's cause is unchanged", readVerdict, [
  ...replies.verdicts.flatMap(({ text, cause }) => (cause ? [[text, `FAIL: ${cause}`]] : [])),
  ["**FAIL:** `_x` is *unset*\n- and so is y", "FAIL: `_x` is *unset*\n- and so is y"],
]);

table("verdicts", (answer) => readVerdict(answer).split(":")[0], [
  ...replies.verdicts.map(({ text, verdict }) => [text, verdict ?? "no verdict"]),
  ["PASS, but two tests are skipped", "no verdict"],
  ["<think>\nFAIL: maybe\n</think>\nPASS", "PASS"],
  ["PASS", "PASS"],
  ["The tests cover it.\r\n**PASS**\r\n", "PASS"],
  ["PASS: all is there", "PASS"],
  ["FAIL: it does not PASS", "FAIL"],
  ["PASS\nFAIL: on second thought", "FAIL"],
  ["PASS or FAIL", "no verdict"],
  ["It does not PASS", "no verdict"],
  ["PASS is impossible here", "no verdict"],
  ["", "no verdict"],
]);
