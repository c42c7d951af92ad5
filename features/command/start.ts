// `/loop [goal] [options]`: what is checked before the loop is turned on, and the state that it starts from.
import * as Pi from "@earendil-works/pi-coding-agent";
import {
  clip,
  DEFAULT_GOAL,
  joinTruthy,
  LINE,
  Loop,
  modelName,
  NO_MODEL,
  type Options,
  Refusal,
  stateToBuildOn,
  turnOn,
} from "../../index.ts";
import { checkGitOptions } from "../git/admit.ts";
import { modelsIn, switchModel } from "../options/models.ts";
import { mergeOptions } from "../options/table.ts";
import { startsAnew, turnedOn } from "../policy/turn-on.ts";
import { otherLoops } from "../remote/addresses.ts";
import { honoursStopWhileDown } from "../remote/dormant.ts";
import { describeLoops, dormantAmong } from "../remote/reach.ts";
import { lacksFile } from "../runtime/specification.ts";
import { Tasks } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";
import { checkAllowed } from "../verify/gather.ts";
import { warnOfOwnReviewer } from "../verify/reviewer.ts";
import { checkShell } from "../verify/shell.ts";
import type { Command } from "./parse.ts";
import { Preparation } from "./prepare.ts";

/** Checks the options against this machine, and gives each model its full name. */
function resolvedOptions(ctx: Pi.ExtensionContext, options: Options): Options {
  const names = modelsIn(ctx, options).map(({ name, model, level }) => [
    name,
    joinTruthy(":", modelName(model), level),
  ]);
  if (!ctx.model && !options.model) throw new Refusal(NO_MODEL);
  if (options.file && !options.prepare && lacksFile(options, ctx.cwd)) {
    throw new Refusal(`--file ${clip(options.file, LINE)} is not a file in ${ctx.cwd}.`);
  }
  return { ...options, ...Object.fromEntries(names) };
}

/** Refuses the default goal in print mode, unless this Pi has had a conversation to carry on. */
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

/** Runs a `/loop` command. `signal` is aborted if the user stops the loop before it has taken effect. */
export async function startLoop(loop: Loop, command: Command, signal: AbortSignal): Promise<void> {
  const { ctx, display } = loop;
  const { goal: typed, options: given, warning } = command;
  const before = stateToBuildOn(loop, typed);
  const anew = startsAnew(before);
  if (!typed && !before.goal) refuseDefaultGoal(loop);
  if (honoursStopWhileDown(loop, typed)) return;
  const options = resolvedOptions(ctx, mergeOptions(anew && typed ? {} : before.options, given));
  display.warnOnce("check");
  warnOfOwnReviewer(loop, options);
  if (options.check) await checkShell(loop, options.check, signal);
  if (given.allow && options.allow && !options.prepare) await checkAllowed(loop, options.allow);
  await checkGitOptions(loop, options, given);
  signal.throwIfAborted();
  const goal = typed ?? (before.goal || DEFAULT_GOAL);
  if (warning) display.warn(warning);
  if (options.prepare) return service(loop, Preparation).start({ ...before, goal, options }, signal);
  if (options.model && (anew || given.model)) await switchModel(loop, options.model);
  signal.throwIfAborted();
  service(loop, Tasks).clearFault();
  await turnOn(loop, typed, (state) => turnedOn(state, goal, options, Date.now()));
}
