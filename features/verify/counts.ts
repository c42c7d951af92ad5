// Counts the tests that a check has run, from the summary that its runner prints.

/** A line that begins with a count: "= 1 failed, 2 passed", "Tests: 3 passed", "test result: ok. 4 passed". */
const SUMMARY = /^(?:[ \t=]*(?:Tests:? +)?|test result: \w+\. )(\d+ [a-z]+\b.{0,200})/gm;
const RAN = /(?<![\d.])(\d+) (?:pass(?:ed|ing)?|fail(?:ed|ing)?|examples?)\b/g;
/** Node's runner and Python's unittest put the figure last. */
const FIGURE_LAST =
  /^(?:[#ℹ] (?:pass|fail)|Ran) (\d+)(?:$| tests? in)|^(?:OK|FAILED) \(.{0,60}skipped=(\d+)/gm;
/** Jasmine and nextest give a total, and Jasmine's includes what is pending. */
const TOTAL =
  /^(\d+) specs?, \d+ failures?(?:, (\d+) pending)?|^ *Summary \[[^\]\n]{1,20}\] (?:\d+\/)?(\d+) tests? run/gm;
/** pytest adds each failed subtest to its failures, and no subtest to its passes. */
const FAILED_SUBTEST = /^SUBFAILED\b/gm;
const SAYS_NONE = /^[ \t=]*no (?:test|spec)s? (?:ran|(?:files )?found)/im;

/**
 * The number of tests that passed or failed. Undefined where the text does not say: "0 failed" alone is no count. A
 * part of an output may give less than 0.
 */
export function testsIn(text: string): number | undefined {
  const summaries = Array.from(text.matchAll(SUMMARY), ([, summary]) => summary).join("\n");
  const first = Array.from(summaries.matchAll(RAN), ([, count]) => Number(count));
  const last = Array.from(
    text.matchAll(FIGURE_LAST),
    ([, ran = 0, skipped = 0]) => Number(ran) - Number(skipped),
  );
  const totals = Array.from(
    text.matchAll(TOTAL),
    ([, specs, pending = 0, run]) => Number(specs ?? run) - Number(pending),
  );
  const subtests = text.match(FAILED_SUBTEST)?.length ?? 0;
  const total = [...first, ...last, ...totals].reduce((sum, count) => sum + count, 0) - subtests;
  const says =
    last.length + totals.length > 0 ||
    SAYS_NONE.test(text) ||
    /\d (?:pass|examples|skipped|deselected|pending|todo)/.test(summaries);
  return total !== 0 || says ? total : undefined;
}
