// Counts the requests of an eight-hour night on the policy alone.
import { judgedRound, openedRound } from "../features/policy/judge.ts";
import { INITIAL } from "../features/policy/stored.ts";
import { turnedOn } from "../features/policy/turn-on.ts";
import { patched } from "../features/rounds/state.ts";
import { afterCheck } from "../features/verify/ranking.ts";
import { readRounds } from "../index.ts";
import { call, error, reply, tick } from "../test/harness/entries.js";

import { emptyLog, facts, next, prepared, ranRound } from "../test/harness/states.js";

const SECONDS = 8 * 3600;
const BLOCKED = "LOOP_BLOCKED: I need the key.";
const LIMIT = "429 You have hit your usage limit. Resets in 12d 4h.";

const GREEN = { passed: true, status: "exit 0", output: "" };
const works = ({ round }) => [...call("bash", { command: `echo ${round}` }), reply(`Did ${round}.`)];

const NIGHTS = [
  { name: "watching a green check", most: 0, options: { check: "c", watch: true, delay: 60 }, model: works },
  { name: "blocked", most: 130, model: () => [reply(BLOCKED)] },
  {
    name: "blocked, after a tool call each round",
    model: (at) => [...works(at).slice(0, -1), reply(BLOCKED)],
  },
  { name: "under a usage limit with a stated reset", most: 35, model: () => [error(LIMIT)] },
];

const requestsIn = (entries) => entries.filter(({ message }) => message.role === "assistant").length;

/** Asks `next` all night, on a clock of its own. An attempt at a round and a check take a second each. */
function play({ options = {}, model }) {
  let [state, entries, requests] = [turnedOn(INITIAL, "G", options, 0), [], 0];
  for (let now = 1; now < SECONDS * 1000;) {
    const step = next(prepared(state), facts({ now }));
    if (step.do === "wait") now = step.until;
    else if (step.do === "judge") state = judgedRound(state, now);
    else if (step.name === "recheck") state = patched(state, afterCheck(state, GREEN, (now += 1000), 1000));
    else if (step.do === "send") {
      const added = model({ round: openedRound(state).iteration });
      const earlier = state.open ? entries : [];
      state = openedRound(state);
      entries = [...earlier, tick(state.iteration, now), ...added];
      requests += requestsIn(added);
      state = ranRound({ ...emptyLog(), state }, readRounds(entries), { now: (now += 1000) });
    } else throw new Error(`These nights have no ${step.name ?? step.do}`);
  }
  return requests;
}

export const nights = () => NIGHTS.map((night) => ({ ...night, requests: play(night) }));
