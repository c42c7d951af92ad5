// Reads the reviewer's answer.
import { clip } from "../../index.ts";
import { LONGEST_REPORT } from "../util/text.ts";

const NO = /^\W*(?:not\b|no(?:ne|pe)?(?:\W*$|[,.])|false\b|never\b|won['’]t|n\/a|pending|just kidding)/i;

const UNMET =
  /(?:\bnot|n['’]t) (?:\w+ ){0,2}(?:met|done|reached|completed?|finished|achieved)\b|\bnot yet\b|\b(?:incomplete|unfinished|unmet)\b/i;

const HEDGE =
  /[?❌✗]|\b(?:but|except|partial(?:ly)?|partly|almost|nearly|mostly|maybe|perhaps|probably|assuming|unless|pending|(\d+) ?(?:of|out of|\/) ?(?!\1\b)\d+)\b/i;

const VERDICT =
  /^[ \t#>]{0,9}([*_`]{0,3})(?:verdict[*_]{0,2}:[*_` ]{0,6})?(PASS|FAIL)(?:ED)?(?![^\W_]|-\w)(.*)/i;

/** `PASS`, `FAIL: cause`, or `no verdict: why`. The cause is the reviewer's own text. */
export function readVerdict(answer: string): string {
  const lines = (answer.split(/<\/think(?:ing)?>/).at(-1) ?? "").trim().split(/\r?\n/);
  let passed = false;
  for (const [i, line] of lines.entries()) {
    const [, emphasis = "", word = "", after = ""] = VERDICT.exec(line) ?? [];
    const rest = after.replace(/^[*_`]+/, "");
    const shouted = word === word.toUpperCase();
    const setApart = /^(?:\s*$|[.:!,]| +[-—–] )/.test(rest);
    // "Pass: 3" and "Fail: 2" count tests.
    if (!word || (!shouted && /^\W*\d/.test(rest)) || /^ (?:or|and) (?:PASS|FAIL)/i.test(rest)) continue;
    if (word.toUpperCase() === "PASS") passed ||= setApart && !HEDGE.test(rest) && !NO.test(rest);
    else if (setApart || shouted) {
      const closed = emphasis && after === rest ? rest.replace(emphasis, "") : rest;
      const cause = [closed.replace(/^[:.,!]?(?: *[-—–] )?/, ""), ...lines.slice(i + 1)].join("\n").trim();
      return `FAIL: ${clip(cause, LONGEST_REPORT) || "no cause given"}`;
    }
  }
  const text = lines.join("\n");
  return passed && !/\bFAIL\b(?!-)/.test(text) && !UNMET.test(text)
    ? "PASS"
    : "no verdict: the answer was unreadable";
}
