// --prepare: one run that writes a specification and a check, in place of the loop.
import { resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import {
  isFile,
  joinTruthy,
  LoopPart,
  oneLine,
  type Options,
  Refusal,
  type State,
  thisPi,
} from "../../index.ts";
import { HangDetector } from "../limits/hangs.ts";
import { echoOptions, endsWhenMet } from "../options/table.ts";
import { INITIAL } from "../policy/stored.ts";
import { Registration } from "../remote/addresses.ts";
import { Headless, isGone } from "../runtime/headless.ts";
import { lacksFile } from "../runtime/specification.ts";
import { BorrowedModel, giveBackIfOff } from "../unstick/borrowed-model.ts";
import { service } from "../util/service.ts";

function prepareRequest(goal: string, file: string): string {
  return `Prepare this goal for another model, which will work on it unattended. Do not start the work itself. Goal:
${goal}

1. Study the project.
2. Write ${file}: the objective, non-goals, measurable criteria, small milestones, and your assumptions.
3. If a command can check the goal, write check.sh: it exits 0 only when the goal is met, reads no input, and may print "SCORE: <number>", higher being better. Run it once.
Where either file exists, read it and update it; discard nothing that still holds. Ask no questions.`;
}

/** Starts the run of --prepare, follows it, and reports how it has ended. */
export class Preparation extends LoopPart {
  running = false;

  /** Starts the run. `signal` is aborted if the user stops the loop before this command has taken effect. */
  async start({ goal, options: given, ...before }: State, signal: AbortSignal): Promise<void> {
    const { pi, ctx, store, display } = this.loop;
    const { prepare: _prepare, model, file = "GOAL.md", ...rest } = given;
    if (before.phase !== "off" || !ctx.isIdle())
      throw new Refusal("--prepare needs the loop off and Pi idle.");
    const options = { ...rest, file };
    const { iteration, base, startedAt, owner } = before;
    store.update(() => ({ ...INITIAL, iteration, base, startedAt, owner, goal, options }));
    store.save();
    if (model) await service(this.loop, BorrowedModel).start(model);
    display.say(`Preparing. The loop stays off.\nGoal: ${oneLine(goal)}\nOptions: ${echoOptions(given)}`);
    pi.sendMessage(
      { customType: "pi-loop-prepare", content: prepareRequest(goal, file), display: true },
      { triggerTurn: true },
    );
    if (signal.aborted) ctx.abort();
    this.running = true;
    const listing = service(this.loop, Registration);
    listing.open(thisPi(ctx), "preparing");
    void this.follow(options).finally(() => {
      this.running = false;
      listing.close();
    });
  }

  private async follow(options: Options): Promise<void> {
    const { loop } = this;
    const [began, steps] = [Date.now(), service(loop, HangDetector)];
    while (!isGone(loop) && !loop.ctx.isIdle()) {
      if (steps.isHung(options)) loop.ctx.abort();
      // On a heartbeat, the features look for a stalled request and for a stop from another Pi.
      loop.events.emit("heartbeat");
      await sleep(20);
    }
    if (isGone(loop)) return;
    service(loop, Headless).commandEnded(this.report(options, began) ? 0 : 1);
    await giveBackIfOff(loop);
  }

  /** Tells the user how the run has ended, and says whether it has done its work. */
  private report(options: Options, began: number): boolean {
    const { ctx, store, display } = this.loop;
    const reply = store.lastReply();
    const finished = reply && reply.timestamp >= began && ["stop", "length"].includes(reply.stopReason);
    if (!finished || lacksFile(options, ctx.cwd)) {
      display.warn(`--prepare ended before ${options.file} was ready.`);
      return false;
    }
    const check = isFile(resolve(ctx.cwd, "check.sh")) ? "bash check.sh" : undefined;
    const command = echoOptions({ check, "until-done": !endsWhenMet(options) && !options.watch, ...options });
    const files = joinTruthy(" and ", options.file, check && "check.sh");
    display.say(`Read ${files}, then run in this session:\n/loop ${command}`);
    return true;
  }
}
