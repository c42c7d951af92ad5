// Counts the tests that a check has run, from the summary that its runner prints.

/** A line that begins with a count: "= 1 failed, 2 passed", "Tests: 3 passed", "test result: ok. 4 passed". */
const SUMMARY = /^[ \t=]*(?:Tests:? +|test result: \w+\. )?(\d+ [a-z]+\b.{0,200})/gm;
const RAN = /(?<![\d.])(\d+) (?:pass(?:ed|ing)?|fail(?:ed|ing)?|examples?)\b/g;
/** Node's runner and Python's unittest put the figure last. */
const FIGURE_LAST =
  /^(?:[#ℹ] (?:pass|fail)|Ran) (\d+)(?:$| tests? in)|^(?:OK|FAILED) \(.{0,60}skipped=(\d+)/gm;
const SAYS_NONE = /^[ \t=]*no tests? (?:ran|(?:files )?found)/im;

/** Those that passed or failed. Undefined where the text does not say: "0 failed" alone is no count. */
export function testsIn(text: string): number | undefined {
  const summaries = Array.from(text.matchAll(SUMMARY), ([, summary]) => summary).join("\n");
  const first = Array.from(summaries.matchAll(RAN), ([, count]) => Number(count));
  const last = Array.from(
    text.matchAll(FIGURE_LAST),
    ([, ran = 0, skipped = 0]) => Number(ran) - Number(skipped),
  );
  const total = [...first, ...last].reduce((sum, count) => sum + count, 0);
  const says =
    last.length > 0 ||
    SAYS_NONE.test(text) ||
    /\d (?:pass|examples|skipped|deselected|pending|todo)/.test(summaries);
  return total !== 0 || says ? total : undefined;
}
