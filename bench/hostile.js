// Times the parser and the detectors on text made to upset regular expressions.
import { parseCommand } from "../features/command/parse.ts";
import { headline } from "../features/rounds/replies.ts";
import { Repeats, workOf } from "../features/rounds/sameness.ts";
import {
  feedStream,
  isDegenerate,
  isNearCopy,
  NEW_STREAM,
  runDetector,
} from "../features/unstick/detectors.ts";
import { claimIn } from "../features/verify/claims.ts";
import { TestCounter } from "../features/verify/counts.ts";
import { figureAt, findFigure } from "../features/verify/figures.ts";
import { boxesIn, markdownFiles } from "../features/verify/lists.ts";
import { excerpt } from "../features/verify/output.ts";
import { mayHideItsPipe, mayPassByPipefail } from "../features/verify/pipes.ts";
import { readVerdict } from "../features/verify/verdicts.ts";
import { errorKind, readReset, Refusal } from "../index.ts";

const UNITS = [
  ..." \n\t\"'`“‘„-—\\>0a我.*_",
  "' ",
  "a'",
  " '",
  ' "',
  "“a",
  "-- ",
  "--x ",
  "--fresh ",
  "--max 1 ",
  "```\n",
  "a b ",
  "0 ",
  "1.",
  "a. ",
  "sed -a ",
  "> ",
  "\x1b[",
  "\x1b]",
  "SCORE: ",
  "FAIL ",
  "LOOP_DONE ",
  "a b c d e f g ",
  "1h ",
  "--watch ",
  "no ",
  "limit ",
  "<!--",
  "- [ ] ",
  "a: [1 ms ",
  "a.md ",
  "| cat ",
  "FAIL\n",
];
const LEADS = [
  "",
  "x ",
  "x --check ",
  'x --check "',
  "x --check “",
  "x --delay ",
  "x --fresh",
  "--",
  "LOOP_DONE",
  "SCORE: ",
  "echo ",
  "Try again in ",
  "PASS",
  "x --max-time ",
  "stop",
];

function parse(text) {
  try {
    parseCommand(text);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
  }
}

function stream(text) {
  let state = NEW_STREAM;
  const runs = runDetector(Infinity);
  for (let at = 0; at < text.length; at += 200) {
    state = feedStream(state, text.slice(at, at + 200));
    isDegenerate(state);
    runs(text.slice(at, at + 200));
  }
}

function repetition(text) {
  const call = { name: "bash", args: { command: text }, result: [{ type: "text", text }] };
  isNearCopy(text, text);
  workOf([call]);
  new Repeats().add(call);
}

const READERS = {
  "command line": parse,
  claim: claimIn,
  score: (text) => figureAt(findFigure(text)?.text ?? text),
  figure: (text) => findFigure(text.replaceAll("a", "a "), "a"),
  report: headline,
  boxes: boxesIn,
  "file names": (text) => markdownFiles(text, [import.meta.dirname]),
  output: (text) => excerpt(text, 4000),
  pipe: (text) => [mayPassByPipefail(text), mayHideItsPipe(text)],
  "test count": (text) => new TestCounter().add(text).total,
  verdict: readVerdict,
  error(errorMessage) {
    errorKind({ stopReason: "error", errorMessage });
    readReset(errorMessage, 0);
  },
  repetition,
  stream,
};

function time(read, lead, unit, length, repeats) {
  const text = `${(lead + unit.repeat(length)).slice(0, length - 1)}z`;
  const times = Array.from({ length: repeats }, () => {
    const started = performance.now();
    read(text);
    return performance.now() - started;
  });
  return Math.min(...times);
}

/** For each reader: its slowest input of 100,000 characters, and the same input at a quarter of that. */
export function hostileTimes() {
  return Object.entries(READERS).map(([name, read]) => {
    const leads = read === stream ? [""] : LEADS;
    const inputs = leads.flatMap((lead) =>
      UNITS.map((unit) => ({ lead, unit, ms: time(read, lead, unit, 100_000, 1) })),
    );
    const { lead, unit } = inputs.reduce((a, b) => (b.ms > a.ms ? b : a));
    return {
      name,
      input: lead + unit,
      quarter: time(read, lead, unit, 25_000, 5),
      full: time(read, lead, unit, 100_000, 5),
    };
  });
}
