import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import test from "node:test";
import { shellWord } from "../../../features/util/text.ts";
import { table } from "../../harness/states.js";

table("a word has the quotes that every shell knows, unless one of them would expand it", shellWord, [
  ["/loop-branch", "/loop-branch"],
  ["/loop status", '"/loop status"'],
  ["C:/My files/it's.jsonl", `"C:/My files/it's.jsonl"`],
  ["@scope/a.js", '"@scope/a.js"'],
  ["$HOME", "'$HOME'"],
  ["go!", "'go!'"],
]);

test("a word reaches a command of the shell as it was", () => {
  for (const text of ["a b", "it's", 'a "b"', "$(echo no)", "`echo no`", "a\\", "*", "a;b", "~", ""]) {
    assert.equal(execFileSync("sh", ["-c", `printf '[%s]' ${shellWord(text)}`]).toString(), `[${text}]`);
  }
});
