// --unstick: decides which rounds are stuck, and what the loop tries after each further one.
import * as Ai from "@earendil-works/pi-ai";
import {
  Count,
  doubled,
  field,
  Flag,
  type HintRow,
  IDLE_ROUNDS,
  type State,
  type StateOf,
} from "../../index.ts";
import { unsticks } from "../options/table.ts";
import { didNothingNew, type Progress } from "../rounds/progress.ts";
import type { Patch } from "../rounds/state.ts";
import type { Task } from "../runtime/tasks.ts";
import { PROGRESS_FILE } from "../util/files.ts";
import { service } from "../util/service.ts";
import { isRepeatedWrite } from "../verify/repeated-writes.ts";
import { BorrowedModel } from "./borrowed-model.ts";

const STUCK_WAIT = { first: 2, most: 60 };
const STUCK_ROUNDS_FOR = { rescue: 3, handover: 5 };
const BARREN_ROUNDS = 8;
export const PENALTY = { size: 0.5, rounds: 3 };
const STRATEGIES = 5;

export const UNSTICK_FIELDS = {
  stuck: field(Count, "start"), // Rounds in a row that were stuck.
  barren: field(Count, "start"), // Rounds in a row that changed no file and set no best.
  penaltyUntil: field(Count, "start"), // The last round whose requests have sampling penalties.
  unforced: field(Flag, "start"), // The provider has rejected a request that required a tool call.
};

declare module "../../index.ts" {
  interface State extends StateOf<typeof UNSTICK_FIELDS> {}
  interface Cuts {
    unstick: "degenerate";
  }
  interface Hints {
    unstick: keyof typeof UNSTICK_HINTS;
  }
}

export function judgeStuck(before: State, afterRound: State, progress: Progress): Patch {
  const { outcome, found, options } = before;
  // A blocked model is not stuck: no strategy helps where only the user can.
  if (!outcome || !unsticks(options) || outcome.claim === "blocked") return { stuck: 0, barren: 0 };
  const changed = Boolean(found.files ?? outcome.edited);
  const barren = changed || progress.gained ? 0 : before.barren + 1;
  const looping =
    outcome.cut === "degenerate" || outcome.cut === "repeating" || didNothingNew(before, progress);
  const talking = afterRound.toolless >= IDLE_ROUNDS || (outcome.copied && !changed);
  const stuck =
    !progress.gained && (looping || talking || progress.stalled || isRepeatedWrite({ ...outcome, ...found }))
      ? before.stuck + 1
      : 0;
  return {
    barren,
    stuck,
    penaltyUntil: givesStrategy(stuck) ? before.iteration + PENALTY.rounds : before.penaltyUntil,
  };
}

function givesStrategy(stuck: number): boolean {
  return stuck > 0 && stuck !== STUCK_ROUNDS_FOR.rescue && stuck !== STUCK_ROUNDS_FOR.handover;
}

/** A hint that suggests a strategy. The strategies take turns from one stuck round to the next. */
function strategy(turn: number, text: string): HintRow {
  return {
    says: `You are stuck. ${text}`,
    when: (_round, { stuck, interventions }) =>
      givesStrategy(stuck) && (interventions.strategy ?? 0) % STRATEGIES === turn,
    wait: ({ stuck }) => doubled(STUCK_WAIT, stuck),
    counts: "strategy",
  };
}

export const UNSTICK_HINTS = {
  degenerate: {
    says: "Your last reply repeated itself without end and was discarded.",
    when: ({ cut }) => cut === "degenerate",
  },
  barren: {
    says: "Many rounds have changed no file and set no best score. If work is left, produce something tangible now.",
    when: (_round, { barren }) => barren >= BARREN_ROUNDS,
  },
  rethink: strategy(0, "Try a different approach."),
  switch: strategy(1, "Switch to another subtask."),
  writeDown: strategy(2, "Write down the state and the next steps, then do the first."),
  fixOne: strategy(3, "Fix exactly one failure."),
  reviewDiff: strategy(4, "Review the recent diff and mend what you find."),
  forceCall: {
    says: "You are stuck. Open this round with a tool call, and not the one recent rounds opened with.",
    when: (_round, { stuck, options }) => stuck === STUCK_ROUNDS_FOR.rescue && !options["rescue-model"],
    counts: "forced call",
  },
  rescue: {
    says: `You stand in for a stuck model for this one round. Finish one thing, then leave three concrete next steps in ${PROGRESS_FILE} and in your reply.`,
    when: (_round, { stuck, options }) => stuck === STUCK_ROUNDS_FOR.rescue && options["rescue-model"],
    // The rescue model gets one try; the retry is the worker's.
    once: true,
    counts: "rescue",
  },
  handedOver: {
    says: "You were stuck. Take a new look at the project and choose another way.",
    when: (round, { stuck }) => stuck === STUCK_ROUNDS_FOR.handover || (stuck > 0 && isRepeatedWrite(round)),
    afterHandover: true,
  },
} satisfies Record<string, HintRow>;

export const UNSTICK_TASKS = {
  rescue: {
    due: ({ hints, options, loan }) => hints.includes("rescue") && options["rescue-model"] && !loan,
    async run(loop, { options, hints }, { epoch }): Promise<Patch> {
      try {
        await service(loop, BorrowedModel).start(options["rescue-model"] ?? "");
        if (loop.store.state.loan) return { lentIn: epoch };
      } catch (error) {
        loop.display.warn(Ai.formatThrownValue(error));
      }
      return { hints: hints.filter((hint) => hint !== "rescue") };
    },
  },
} satisfies Record<string, Task>;
