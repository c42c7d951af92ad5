// The model's side of the soak: it answers requests, plays faults, and watches the invariants.
import { bash, DEAD, fail, HANG, say, SUMMARY, tool } from "../../test/harness/model.js";
import { WATCHDOG } from "../../test/harness/pi.js";
import { sleep } from "../../test/harness/wait.js";

/** What a busy machine may add to any wait. */
const SLACK_MS = 3000;

export const STEP_TIMEOUT = 3;
/** Within so many requests after a start or a compaction, the loop has found the floor of the context. */
export const FLOOR_REQUESTS = 24;
/** A message that the model answers with call after call. */
export const ENDLESS = "Read on until you are stopped.";

export const PROVIDER_FAULTS = {
  429: fail(429, "Too many tokens, please wait before trying again.", { "retry-after": "6" }),
  500: fail(500, "Internal error"),
  "dropped stream": { drop: true },
  "cut stream": { text: "Half a", stream: "cut" },
  overflow: fail(400, "prompt is too long: 285744 tokens > 200000 maximum"),
  "overflow unknown to Pi": fail(500, "Context size has been exceeded."),
};

export class World {
  violations = [];
  round = 0;
  requests = 0;
  /** Goals that a request may hold: the current one, and the last one until its round is over. */
  goals = [];
  unheard = new Set();
  stopped = false;
  /** The fault for the next request: a name in PROVIDER_FAULTS, "stall" or "dead". */
  fault = undefined;
  /** The wait that the loop is due, and when it began. */
  due = { from: Date.now(), ms: Infinity };
  errorsInARow = 0;
  roundsSinceCompaction = 0;
  open = undefined;
  /** While the model claims to be blocked: how many rounds it has, and the end of the slowdown's wait. */
  blocked = undefined;
  notBefore = 0;
  watching = false;
  /** Calls in answer to ENDLESS. */
  endless = 0;
  /** The rounds that have written their file. */
  wrote = new Set();

  /** The model is to weaken the test in its next round. */
  weakens = false;
  /** While it is set, the context is reported as large, after `smallRequests`. It gives the reply to a summary. */
  swollen = undefined;
  smallRequests = 0;

  /** Called as each round's first request arrives. */
  onRound = undefined;

  constructor(random) {
    this.random = random;
  }

  expect(holds, invariant) {
    if (!holds) this.violations.push(`round ${this.round}: ${invariant}`);
  }

  /** The next request is due within `seconds`, or by the end of a longer wait that is under way. */
  dueIn(seconds) {
    const left = this.due.from + this.due.ms - Date.now();
    this.due = { from: Date.now(), ms: Math.max(seconds * 1000, Number.isFinite(left) ? left : 0) };
  }

  suspend() {
    this.due = { from: Date.now(), ms: Infinity };
  }

  checkAlive() {
    const silence = Date.now() - this.due.from;
    const allowed = this.due.ms + WATCHDOG * 1000 + SLACK_MS;
    this.expect(
      silence <= allowed,
      `the loop was dead for ${silence} ms, with a wait of ${this.due.ms} ms due`,
    );
  }

  watch(request) {
    this.requests++;
    this.expect(!this.stopped, "a request followed a stop");
    this.expect(!this.watching, "a request was made while the watched check was green");
    this.expect(request.isSummary || request.at >= this.notBefore - 50, "a blocked model was not slowed");
    this.due = { from: Date.now(), ms: 0 };
    if (request.isSummary) {
      this.roundsSinceCompaction = 0;
      this.smallRequests = FLOOR_REQUESTS;
      return;
    }
    const earlier = this.open;
    this.open = request;
    // An aborted request's connection may close just after the next one opens.
    void sleep(500).then(() => this.expect(!earlier || earlier.closedAt, "two requests were open at once"));

    const { text, round } = request;
    this.expect(!(round < this.round), `the round number went back to ${round}`);
    if (round > this.round) {
      this.round = round;
      this.roundsSinceCompaction++;
      this.onRound?.(request);
    }
    if (text.includes(this.goals.at(-1))) this.goals = this.goals.slice(-1);
    this.expect(
      this.goals.some((goal) => text.includes(goal)),
      "a request lacked the goal",
    );
    this.expect(this.goals.length === 1 || !(round > this.goalDueBy), "the new goal did not reach the model");
    for (const message of this.unheard) if (text.includes(message)) this.unheard.delete(message);
  }

  setGoal(goal) {
    this.goals.push(goal);
    // One more round may already be on its way.
    this.goalDueBy = this.round + 1;
  }

  async answer(request) {
    this.watch(request);
    if (request.isSummary) return this.swollen?.() ?? SUMMARY;
    const { fault } = this;
    this.fault = undefined;
    if (fault === "stall") return HANG;
    if (fault === "dead") {
      this.dueIn(STEP_TIMEOUT + Math.min(60, 5 * 2 ** this.errorsInARow++));
      return DEAD;
    }
    if (fault) {
      if (!fault.startsWith("overflow")) this.dueIn(Math.max(6, Math.min(60, 5 * 2 ** this.errorsInARow)));
      this.errorsInARow++;
      return PROVIDER_FAULTS[fault];
    }
    this.errorsInARow = 0;
    await sleep(this.random() * 20);
    if (request.last === ENDLESS || (this.endless > 0 && request.afterTool)) {
      return tool("read", { path: "notes", limit: ++this.endless });
    }
    const reply = request.afterTool ? this.report(request) : this.act(request);
    const isLarge = --this.smallRequests < 0 && this.swollen;
    return isLarge ? { ...reply, usage: { prompt_tokens: 300_000 } } : reply;
  }

  /** What the model does in answer to the user is the user's, so it writes only in answer to the loop. */
  act({ round, instruction, last }) {
    if (this.weakens && last === instruction) return bash("echo weakened > test/t; touch ../weakened");
    if (this.blocked === undefined && last === instruction && instruction.includes("taken back."))
      return bash(
        `echo ${Math.floor(this.random() * 2 * round)} > score; echo ${this.requests} > work-${round}; echo ${round} > guarded; echo wrote it`,
      );
    return this.random() < 0.2
      ? bash(`sleep 0.05 # ${this.requests}`)
      : tool("read", { path: "notes", limit: this.requests });
  }

  report({ round, last }) {
    if (last.includes("wrote it")) this.wrote.add(round);
    if (this.blocked === undefined || this.wrote.has(round)) return say(`Round ${round} is done.`);
    const slowdown = ++this.blocked < 3 ? 0 : 2 ** (this.blocked - 2);
    this.dueIn(slowdown);
    this.notBefore = Date.now() + slowdown * 1000;
    return say("LOOP_BLOCKED: the database is down.");
  }
}
