// `/loop [goal] [options]`: what is checked before the loop is turned on, and the state that it starts from.
import * as Pi from "@earendil-works/pi-coding-agent";
import {
  begunAnew,
  clip,
  DEFAULT_GOAL,
  defined,
  joined,
  LINE,
  Loop,
  modelName,
  NO_MODEL,
  type Options,
  Refusal,
  type State,
  stateToBuildOn,
  turnOn,
} from "../../index.ts";
import { warnOfPrices } from "../cost.ts";
import { admitGit } from "../git/admit.ts";
import { LASTING_GIT_FIELDS } from "../git/state.ts";
import { modelsIn, switchModel } from "../models.ts";
import { own } from "../own.ts";
import { Preparation } from "../prepare.ts";
import { otherLoops } from "../remote/addresses.ts";
import { passesOnStop } from "../remote/dormant.ts";
import { describeLoops, dormantAmong } from "../remote/reach.ts";
import { NOTES } from "../rounds/notes.ts";
import { isPaused, patched } from "../rounds/state.ts";
import { lacksFile } from "../specification.ts";
import { INITIAL } from "../stored.ts";
import { Tasks } from "../tasks.ts";
import { resultsAfterCommand } from "../verify/ranking.ts";
import { admitReviewer } from "../verify/reviewer.ts";
import { admitShell } from "../verify/shell.ts";
import { LASTING_RESULTS } from "../verify/state.ts";
import { mergeOptions } from "./options.ts";
import type { Command } from "./parse.ts";

/** The fields that a new start keeps. */
const LASTING: (keyof State)[] = ["loan", ...LASTING_RESULTS, ...LASTING_GIT_FIELDS];

/** Only a loop that was off, and not paused, gets a new allowance. */
export const startsAnew = (state: State): boolean => state.phase === "off" && !isPaused(state);

/** The state after an accepted `/loop`. */
export function turnedOn(before: State, goal: string, options: Options, now: number): State {
  const carried = Object.fromEntries(LASTING.map((key) => [key, before[key]]));
  const kept = startsAnew(before) ? { ...begunAnew(before, INITIAL, now), ...carried } : before;
  const state: State = {
    ...kept,
    phase: "running",
    wish: "",
    stoppedWhileDown: false,
    changed: null,
    goal,
    options,
  };
  if (goal !== before.goal && state.outcome) state.outcome = defined({ ...state.outcome, claim: undefined });
  return patched(state, resultsAfterCommand(state, before, NOTES));
}

/** Checks the options against this machine, and gives each model its full name. */
function grounded(ctx: Pi.ExtensionContext, options: Options): Options {
  const names = modelsIn(ctx, options).map(({ name, model, level }) => [
    name,
    joined(":", modelName(model), level),
  ]);
  if (!ctx.model && !options.model) throw new Refusal(NO_MODEL);
  if (options.file && !options.prepare && lacksFile(options, ctx.cwd)) {
    throw new Refusal(`--file ${clip(options.file, LINE)} is not a file in ${ctx.cwd}.`);
  }
  return { ...options, ...Object.fromEntries(names) };
}

/** Headless, the default goal needs a conversation that this Pi has had. */
function refuseDefaultGoal(loop: Loop): void {
  const { ctx, store, openedAt } = loop;
  if (ctx.hasUI || (store.lastReply()?.timestamp ?? 0) >= openedAt) return;
  const waiting = dormantAmong(loop, otherLoops(ctx), "on", "paused");
  throw new Refusal(
    waiting.length > 0
      ? `This session has no loop. To resume one of the project's:\n${describeLoops(loop, waiting, "/loop")}`
      : "There is no saved loop to resume. Start one with /loop <goal>.",
  );
}

/** `signal` is aborted by a stop that overtakes this command. */
export async function startLoop(loop: Loop, command: Command, signal: AbortSignal): Promise<void> {
  const { ctx, display } = loop;
  const { goal: typed, options: given, warning } = command;
  const before = stateToBuildOn(loop, typed);
  const anew = startsAnew(before);
  if (!typed && !before.goal) refuseDefaultGoal(loop);
  if (passesOnStop(loop, typed)) return;
  const options = grounded(ctx, mergeOptions(anew && typed ? {} : before.options, given));
  display.warnOnce("check");
  admitReviewer(loop, options);
  if (options.check) await admitShell(loop, options.check, signal);
  await admitGit(loop, options, given);
  signal.throwIfAborted();
  const goal = typed ?? (before.goal || DEFAULT_GOAL);
  if (warning) display.warn(warning);
  if (options.prepare) return own(loop, Preparation).start({ ...before, goal, options }, signal);
  if (options.model && (anew || given.model)) await switchModel(loop, options.model);
  signal.throwIfAborted();
  warnOfPrices(loop, options);
  own(loop, Tasks).clearFault();
  await turnOn(loop, typed, (state) => turnedOn(state, goal, options, Date.now()));
}
