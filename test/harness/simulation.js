// Plays the policy on a clock of its own: it asks `next` and performs each step with no real waiting.
import {
  changes,
  emptyLog,
  fold,
  instruction,
  internals,
  opened,
  readRounds,
  turnedOn,
} from "../../index.ts";
import { call, compaction, reply, tick } from "./entries.js";

const { afterCheck, afterCompaction, afterHandover, afterReview, afterRun, closed, judged, next, withFound } =
  internals;

export const works = ({ round }) => [...call("bash", { command: `echo ${round}` }), reply(`Did ${round}.`)];
export const checked = (passed, score) => ({
  passed,
  status: passed ? "exit 0" : "exit 1",
  output: "",
  score,
});

/**
 * The world gives `model`, the entries of one attempt; `check`, its result; and optionally `review`,
 * `compact`, `files` (how many a round changed), `facts`, and `after`, which may change the state.
 */
export function simulate(options, world, { seconds = Infinity, requests = Infinity } = {}) {
  const { model = works, check, review, compact, files = () => 1, checkMs = 1000, requestMs = 1000 } = world;
  const [log, entries] = [emptyLog(), []];
  const run = { steps: [], sent: [], log, ending: undefined };
  let [now, cost, waited] = [1, 0, 0];
  let state = internals.woken(turnedOn(log.state, "G", options, 0), now);
  const moment = () => ({ round: state.iteration, now, attempt: run.sent.length });
  const hasTree = options["keep-best"] || options.checkpoint;
  const chores = {
    snapshot: () => ({ ...state, tree: { start: "a", end: "b" } }),
    survey: () => withFound(state, { files: files(moment()), names: "a.js" }),
    commit: () => withFound(state, { committed: true }),
    takeBack: () => withFound(state, { takenBack: true }),
  };
  const perform = {
    wait({ until }) {
      waited += until - now;
      now = until;
      return state;
    },
    check: () => afterCheck(state, check(moment()), (now += checkMs), checkMs),
    review: () => afterReview(state, review(moment()), 0),
    chore: ({ chore }) => chores[chore](),
    close: () => closed(state),
    judge: () => judged(state, now),
    compact() {
      const complaint = compact?.(moment());
      if (!complaint) entries.push(compaction());
      return afterCompaction(state, complaint, now);
    },
    handOver() {
      entries.push(compaction("pi-loop-handover"));
      return afterHandover(state);
    },
    send() {
      if (!state.open) entries.length = 0;
      state = { ...opened(state), tree: hasTree ? { start: "a" } : null };
      run.sent.push({
        round: state.iteration,
        wait: waited / 1000,
        notes: state.notes,
        text: instruction(state),
      });
      waited = 0;
      const added = [tick(state.iteration, now), ...model(moment())];
      entries.push(...added);
      cost += added.reduce((sum, entry) => sum + (entry.message?.usage?.cost.total ?? 0), 0);
      now += requestMs;
      return afterRun({ ...log, state }, readRounds(entries, 8192, 4096), { now, ...world.seen });
    },
  };
  while (now < seconds * 1000) {
    const step = next(state, { now, cost, since: 0, notBefore: 0, ready: true, ...world.facts });
    run.ending = step.ending;
    if (step.do === "stop" || (step.do === "send" && run.sent.length >= requests)) break;
    run.steps.push(step.chore ?? step.do);
    state = perform[step.do](step);
    state = world.after?.(step.do, state, now) ?? state;
    const data = changes(log.state, state);
    if (data)
      fold(log, {
        type: "custom",
        customType: "pi-loop-state",
        data,
        timestamp: new Date(now).toISOString(),
      });
  }
  return { ...run, state, waits: run.sent.map(({ wait }) => wait), rows: log.totals.rows };
}
