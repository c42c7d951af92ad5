// Counts the tests that a check has run, from the summaries that its runners print. A failing run has to count the
// same tests as a passing one, so what is no test, and a second try of the same tests, is left out.

/** What one run of a runner has counted. */
interface Run {
  ran: number;
  failed: number;
}

/** A line that counts tests. One that `continues` belongs to the summary before it. */
interface SummaryRow {
  line: RegExp;
  read(figures: number[], line: string): (Run & { continues?: true }) | undefined;
}

const sumOf = (pattern: RegExp, line: string): number =>
  line.matchAll(pattern).reduce((sum, [, count]) => sum + Number(count), 0);

const SUMMARIES: SummaryRow[] = [
  // Node's runner and Mocha give the failures a line of their own.
  { line: /^[#ℹ] pass (\d+)$/, read: ([ran = 0]) => ({ ran, failed: 0 }) },
  {
    line: /^[#ℹ] fail (\d+)$|^ *(\d+) failing$/,
    read: ([node, mocha = 0]) => ({ ran: node || mocha, failed: node || mocha, continues: true }),
  },
  // So does Python's unittest, whose total has the skipped tests too.
  { line: /^Ran (\d+) tests? in/, read: ([ran = 0]) => ({ ran, failed: 0 }) },
  {
    line: /^(?:OK|FAILED) \(\w+=/,
    read: (_figures, line) => ({
      ran: -sumOf(/skipped=(\d+)/g, line),
      failed: sumOf(/(?:failures|errors)=(\d+)/g, line),
      continues: true,
    }),
  },
  // Jasmine and nextest.
  {
    line: /^(\d+) specs?, (\d+) failures?(?:, (\d+) pending)?/,
    read: ([all = 0, failed = 0, pending = 0]) => ({ ran: all - pending, failed }),
  },
  {
    line: /^ *Summary \[[^\]\n]{1,20}\] (?:\d+\/)?(\d+) tests? run/,
    read: ([ran = 0]) => ({ ran, failed: 0 }),
  },
  { line: /^[ \t=]*no (?:test|spec)s? (?:ran|(?:files )?found)/i, read: () => ({ ran: 0, failed: 0 }) },
  // "= 1 failed, 2 passed", "Tests: 3 passed", "test result: ok. 4 passed". "0 failed" alone is no count.
  {
    line: /^(?:[ \t=]*(?:Tests:? +)?|test result: \w+\. )\d+ [a-z]+\b/,
    read(_figures, line) {
      const failed = sumOf(/(?<![\d.])(\d+) fail(?:ed|ing)?\b/g, line);
      const ran = failed + sumOf(/(?<![\d.])(\d+) (?:pass(?:ed|ing)?|examples?)\b/g, line);
      return ran > 0 || /\d (?:pass|examples|skipped|deselected|pending|todo)/.test(line)
        ? { ran, failed }
        : undefined;
    },
  },
];

/** What a runner counts although it is no test: a subtest in pytest, a hook in Mocha, a whole file in Node's runner. */
const NO_TEST = /^SUBFAILED\b|^ +\d+\) "(?:before|after) (?:all|each)" hook.*(?<!:)$/;
const NODES_FILE =
  /^(?:(ok)|not ok) \d+ - (?:\/.*|\S+)\.[cm]?[jt]sx?$|^(?:(✔)|✖) (?:\/.*|\S+)\.[cm]?[jt]sx? \([\d.]+ms\)$/;
/** A text without these words counts nothing, and need not be read. */
export const MAY_COUNT = /pass|fail|skip|desel|pending|todo|test|spec|example|hook|\.[cm]?[jt]s/i;
const LONGEST_LINE = 400;
/** Finds the lines that any of the above may match, in one pass over a long output. */
const ANY_ROW = [NO_TEST, NODES_FILE, ...SUMMARIES.map(({ line }) => line)]
  .map(({ source }) => source)
  .join("|");
const COUNTING_LINES = new RegExp(`^(?=${ANY_ROW}).{0,${LONGEST_LINE}}`, "gim");
/** Runners that end every run with a summary, and what could keep that from the output. */
const ALWAYS_SUMS_UP = /\b(?:pytest|unittest|jest|vitest|mocha)\b|\bnode\b.* --test\b/;
const MAY_HIDE_OUTPUT = /(?<!2)>|\||\$\(|`|-qq|reporter/;

/** Whether a check whose scripts have this text must print a count whenever its tests have run to their end. */
export const printsCount = (text: string): boolean =>
  ALWAYS_SUMS_UP.test(text) && !MAY_HIDE_OUTPUT.test(text);

/** Reads an output piece by piece. Each piece has to be whole lines. */
export class TestCounter {
  /** Node's runner has passed a file that registered no test: it has plain assertions, or has exited early. */
  hasBareFiles = false;
  private readonly runs: Run[] = [];
  private others = 0;

  add(text: string): this {
    for (const [line] of text.matchAll(COUNTING_LINES)) {
      const file = NODES_FILE.exec(line);
      if (file || NO_TEST.test(line)) this.others++;
      else this.addSummary(line);
      this.hasBareFiles ||= Boolean(file?.[1] ?? file?.[2]);
    }
    return this;
  }

  /** The number of tests that passed or failed. Undefined where the output does not say. */
  get total(): number | undefined {
    const isRetry = ({ ran }: Run, before?: Run): boolean =>
      Boolean(before?.failed && (ran === before.ran || ran === before.failed));
    const counted = this.runs.filter((run, i) => !isRetry(run, this.runs[i - 1]));
    return counted.length > 0 ? counted.reduce((sum, { ran }) => sum + Math.max(0, ran), 0) : undefined;
  }

  private addSummary(line: string): void {
    const row = SUMMARIES.find((each) => each.line.test(line));
    const figures = Array.from(row?.line.exec(line)?.slice(1) ?? [], (figure) => Number(figure) || 0);
    const read = row?.read(figures, line);
    if (!read) return;
    const before = read.continues && this.runs.pop();
    this.runs.push({ ran: (before?.ran ?? 0) + read.ran - this.others, failed: read.failed });
    this.others = 0;
  }
}
