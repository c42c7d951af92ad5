// --unstick: which rounds are stuck, and what each further one brings.
import * as Ai from "@earendil-works/pi-ai";
import { Count, doubled, Flag, IDLE_ROUNDS, type NoteRow, type State } from "../../index.ts";
import { unsticks } from "../command/options.ts";
import { PROGRESS_FILE } from "../files.ts";
import { own } from "../own.ts";
import { didNothingNew, type Progress } from "../rounds/progress.ts";
import type { Patch } from "../rounds/state.ts";
import { StandIn } from "../stand-in.ts";
import type { Task } from "../tasks.ts";
import { isCopy } from "../verify/copies.ts";

const LADDER = { first: 2, most: 60 };
const RUNG = { rescue: 3, handover: 5 };
const BARREN_ROUNDS = 8;
export const PENALTY = { size: 0.5, rounds: 3 };
const STRATEGIES = 5;

export const UNSTICK_FIELDS = {
  stuck: Count, // Rounds in a row that were stuck.
  barren: Count, // Rounds in a row that had nothing to show.
  penaltyUntil: Count, // The last round with sampling penalties.
  unforced: Flag, // The provider rejects a required tool call.
};

declare module "../../index.ts" {
  interface State extends Fields<typeof UNSTICK_FIELDS> {}
  interface Cuts {
    unstick: "degenerate";
  }
  interface Notes {
    unstick: keyof typeof UNSTICK_NOTES;
  }
}

export function climbLadder(before: State, booked: State, progress: Progress): Patch {
  const { outcome, found, options } = before;
  if (!outcome || !unsticks(options)) return { stuck: 0, barren: 0 };
  const changed = Boolean(found.files ?? outcome.edited);
  const barren = changed || progress.gained ? 0 : before.barren + 1;
  const looping =
    outcome.cut === "degenerate" || outcome.cut === "repeating" || didNothingNew(before, progress);
  const talking = booked.toolless >= IDLE_ROUNDS || (outcome.copied && !changed);
  const stuck =
    !progress.gained && (looping || talking || progress.stalled || isCopy({ ...outcome, ...found }))
      ? before.stuck + 1
      : 0;
  return {
    barren,
    stuck,
    penaltyUntil: givesStrategy(stuck) ? before.iteration + PENALTY.rounds : before.penaltyUntil,
  };
}

function givesStrategy(stuck: number): boolean {
  return stuck > 0 && stuck !== RUNG.rescue && stuck !== RUNG.handover;
}

/** The strategies take turns. */
function strategy(turn: number, text: string): NoteRow {
  return {
    says: `You are stuck. ${text}`,
    when: (_round, { stuck, interventions }) =>
      givesStrategy(stuck) && (interventions.strategy ?? 0) % STRATEGIES === turn,
    wait: ({ stuck }) => doubled(LADDER, stuck),
    counts: "strategy",
  };
}

export const UNSTICK_NOTES = {
  degenerate: {
    says: "Your last reply repeated itself without end and was discarded.",
    when: ({ cut }) => cut === "degenerate",
  },
  barren: {
    says: "Many rounds have changed no file and set no best score. Produce something tangible now.",
    when: (_round, { barren }) => barren >= BARREN_ROUNDS,
  },
  rethink: strategy(0, "Try a different approach."),
  switch: strategy(1, "Switch to another subtask."),
  writeDown: strategy(2, "Write down the state and the next steps, then do the first."),
  fixOne: strategy(3, "Fix exactly one failure."),
  reviewDiff: strategy(4, "Review the recent diff and mend what you find."),
  forceCall: {
    says: "You are stuck. Open this round with a tool call, and not the one recent rounds opened with.",
    when: (_round, { stuck, options }) => stuck === RUNG.rescue && !options["rescue-model"],
    counts: "forced call",
  },
  rescue: {
    says: `You stand in for a stuck model for this one round. Finish one thing, then leave three concrete next steps in ${PROGRESS_FILE} and in your reply.`,
    when: (_round, { stuck, options }) => stuck === RUNG.rescue && options["rescue-model"],
    // The rescue model gets one try; the retry is the worker's.
    once: true,
    counts: "rescue",
  },
  handedOver: {
    says: "You were stuck. Take a new look at the project and choose another way.",
    when: (round, { stuck }) => stuck === RUNG.handover || (stuck > 0 && isCopy(round)),
    afterHandover: true,
  },
} satisfies Record<string, NoteRow>;

export const UNSTICK_TASKS = {
  rescue: {
    due: ({ notes, options, loan }) => notes.includes("rescue") && options["rescue-model"] && !loan,
    async run(loop, { options, notes }, { calm }): Promise<Patch> {
      try {
        await own(loop, StandIn).start(options["rescue-model"] ?? "");
        if (loop.store.state.loan) return { lentIn: calm };
      } catch (error) {
        loop.display.warn(Ai.formatThrownValue(error));
      }
      return { notes: notes.filter((note) => note !== "rescue") };
    },
  },
} satisfies Record<string, Task>;
