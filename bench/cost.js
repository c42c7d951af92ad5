// The price of a night: real Pi, a scripted model, and a server that keeps a prefix cache and writes the bill.
// npm run bench:cost -- [WAY …]
import { hash } from "node:crypto";
import { getBuiltinModel } from "@earendil-works/pi-ai/providers/all";
import { lone } from "../test/harness/lone.js";
import { HANG, say, tool } from "../test/harness/model.js";
import { launch, startPi } from "../test/harness/pi.js";
import { createSandbox } from "../test/harness/sandbox.js";
import { until } from "../test/harness/wait.js";

const GOAL = "Improve the project";
/** Pi's default model of Anthropic's. Its prices are in dollars for a million tokens. */
const { cost: PRICE, id: MODEL } = getBuiltinModel("anthropic", "claude-opus-5-5");
const TOKENS = { read: 800, written: 400, file: 10_000, summary: 2000 };
const STEPS_A_ROUND = 25;
const LENGTHS = [200, 600, 2000];
const [WORKING_SETS, WINDOWS] = [
  [20_000, 150_000],
  [200_000, 1_000_000],
];
/** At most this share of the lone file's bill: with 2,000 steps, the large window and the small set; and anywhere. */
const AIMS = { longNight: 0.4, anywhere: 1.1 };

/** A text of so many tokens, at four characters each. */
const text = (tokens, name) =>
  `${name} `
    .padEnd(79, "x")
    .concat("\n")
    .repeat(tokens / 20);

/** Answers requests and bills them. A step is a request for work; reading the working set again is extra. */
class Night {
  steps = 0;
  summaries = 0;
  bill = 0;
  bills = [];
  cached = new Set();
  unread = 0;

  constructor(workingSet) {
    this.files = workingSet / TOKENS.file;
  }

  answer(request) {
    if (this.steps === LENGTHS.at(-1)) return HANG;
    const tokens = Math.ceil(request.size / 4);
    if (request.isSummary) {
      this.summaries++;
      this.bill += (tokens * PRICE.input + TOKENS.summary * PRICE.output) / 1e6;
      return {
        ...say(text(TOKENS.summary, `Summary ${this.summaries}`)),
        usage: { completion_tokens: TOKENS.summary },
      };
    }
    const { hit, continues } = this.lookUp(request);
    if (!continues) this.unread = this.files;
    const isStep = this.unread === 0;
    const [reply, written] = isStep
      ? [this.step(), TOKENS.written]
      : [tool("read", { path: `set-${--this.unread}` }), 20];
    this.bill += (hit * PRICE.cacheRead + (tokens - hit) * PRICE.cacheWrite + written * PRICE.output) / 1e6;
    if (isStep && LENGTHS.includes(this.steps)) this.bills.push(this.bill);
    const details = { cached_tokens: hit, cache_write_tokens: tokens - hit };
    return { ...reply, usage: { completion_tokens: written, prompt_tokens_details: details } };
  }

  step() {
    const words = text(TOKENS.written, `Step ${++this.steps}`);
    return this.steps % STEPS_A_ROUND === 0
      ? say(words)
      : { ...tool("read", { path: `page-${this.steps}` }), text: words };
  }

  /** The tokens of the longest start that an earlier request had too, and whether that is the whole last request. */
  lookUp({ body, messages }) {
    let [key, characters, hit, continues] = ["", 0, 0, false];
    for (const part of [body.tools, ...messages].map((each) => JSON.stringify(each))) {
      [key, characters] = [hash("sha1", key + part), characters + part.length];
      if (this.cached.has(key)) hit = Math.floor(characters / 4);
      continues ||= key === this.latest;
      this.cached.add(key);
    }
    this.latest = key;
    return { hit, continues };
  }
}

const typing = (command) => async (box, isOver) => {
  const pi = await startPi(box);
  await pi.type(command);
  await until(isOver, 3600);
};

const WAYS = {
  lone: (box, isOver) => typing(`/loop ${GOAL}`)(lone(box), isOver),
  package: typing(`/loop ${GOAL}`),
  fresh: typing(`/loop ${GOAL} --fresh`),
  async shell(box, isOver) {
    while (!isOver()) {
      const run = launch(box, ["-p", GOAL]);
      run.child.stdin.end();
      run.child.stdout.resume();
      await until(() => run.exited || isOver(), 3600);
    }
  },
};

async function play(way, contextWindow, workingSet) {
  const night = new Night(workingSet);
  const named = (name, count, tokens) =>
    Array.from({ length: count }, (_, i) => [`${name}-${i}`, text(tokens, `${name} ${i}`)]);
  const files = Object.fromEntries([
    ...named("set", night.files, TOKENS.file),
    ...named("page", LENGTHS.at(-1), TOKENS.read),
  ]);
  const options = { files, contextWindow, modelFields: { cost: PRICE }, keep: false, strict: false };
  const box = await createSandbox((request) => night.answer(request), options);
  try {
    await WAYS[way](box, () => night.bills.length === LENGTHS.length);
    console.error(`${way}, ${contextWindow}, ${workingSet}: ${night.summaries} requests for a summary`);
    return night.bills;
  } finally {
    await box.close();
  }
}

const named = process.argv.slice(2);
const ways = Object.keys(WAYS).filter((way) => way === "lone" || named.length === 0 || named.includes(way));
const line = (...cells) => console.log(`| ${cells.map((cell) => cell.toLocaleString("en")).join(" | ")} |`);
console.log(`At the prices of ${MODEL}: ${JSON.stringify(PRICE)}\n`);
line("Window", "Working set", "Steps", ...ways);
console.log(`|${"---|".repeat(3 + ways.length)}`);
for (const window of WINDOWS) {
  for (const workingSet of WORKING_SETS) {
    const bills = {};
    for (const way of ways) bills[way] = await play(way, window, workingSet);
    for (const [i, length] of LENGTHS.entries()) {
      const isLongNight =
        i === LENGTHS.length - 1 && window === WINDOWS.at(-1) && workingSet === WORKING_SETS[0];
      const cells = ways.map((way) => {
        const share = bills[way][i] / bills.lone[i];
        const missed = way === "package" && share > AIMS[isLongNight ? "longNight" : "anywhere"];
        if (missed) process.exitCode = 1;
        const beside = way === "lone" ? "" : ` (${Math.round(100 * share)}%${missed ? ", **missed**" : ""})`;
        return `$${bills[way][i].toFixed(2)}${beside}`;
      });
      line(window, workingSet, length, ...cells);
    }
  }
}
