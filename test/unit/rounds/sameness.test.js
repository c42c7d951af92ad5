import { judgedRound, openedRound } from "../../../features/rounds/judge.ts";
import { readRounds } from "../../../index.ts";
import { call, reply, tick } from "../../harness/entries.js";
import { ranRound, started, table, emptyLog } from "../../harness/states.js";

const bash = (command, text) => call("bash", { command }, { text });
const progress = (content) => call("write", { path: "PROGRESS.md", content });
const round = (calls, text = "") => [...calls.flat(), reply(text)];
const others = (count) => Array.from({ length: count }, (_, i) => round([bash(`ls ${i}`)]));
const report = (n) =>
  `I ran the ${n} tests again and ${n} of them still fail, so I will look at the parser next.`;

/** The state after these rounds under --unstick. The last has changed `files` files. */
function play(rounds, files = 0) {
  const [log, entries] = [emptyLog(), []];
  let state = started({ unstick: true });
  for (const [i, own] of rounds.entries()) {
    entries.push(tick(i + 1), ...own);
    state = ranRound({ ...log, state: openedRound(state) }, readRounds(entries));
    state = judgedRound({ ...state, found: { files: i === rounds.length - 1 ? files : 0 } }, 0);
    log.totals.rows.push(state.row);
  }
  return state;
}

table("repeated rounds", ([rounds, files]) => play(rounds, files).stuck > 0, [
  [[[round([bash("a")]), ...others(4), round([bash("a")])]], true],
  [[[round([bash("a")]), ...others(5), round([bash("a")])]], false],
  [[[round([bash("test", "3 failed in 1.2s")]), round([bash("test", "3 failed in 1.4s")])]], true],
  [[[round([bash("test", "3 failed")]), round([bash("test", "2 failed")])]], false],
  [[[round([bash("a"), progress("1")]), round([bash("a"), progress("2")])]], true],
  [[[round([bash("a")], report(1)), round([bash("b"), progress("2")], report(2))]], true],
  [[[round([bash("a")], report(1)), round([bash("echo x >> f")], report(2))], 1], false],
]);
