// Takes a line of input that is a command of the loop, and hands it to the code for that command.
import { resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import * as Pi from "@earendil-works/pi-coding-agent";
import {
  COMMAND,
  COMMANDS,
  isFile,
  isTemplate,
  joinTruthy,
  Loop,
  type Opener,
  readVerb,
  Refusal,
  runsElsewhere,
} from "../../index.ts";
import { makeBranch } from "../git/branch/branch.ts";
import { addressElsewhere } from "../remote/addresses.ts";
import { STOP_VERBS } from "../remote/inbox.ts";
import { tell } from "../remote/messages.ts";
import { nameOthers } from "../remote/reach.ts";
import { showStatus } from "../report/status.ts";
import { Headless } from "../runtime/headless.ts";
import { service } from "../util/service.ts";
import { complete, fullHelp, SHORT_HELP, SUBCOMMAND_HELP } from "./help.ts";
import { parseCommand, withGoal } from "./parse.ts";
import { Preparation } from "./prepare.ts";
import { CommandQueue } from "./queue.ts";
import { commandMeant, type Subcommand, SUBCOMMANDS, unknownCommand } from "./slips.ts";
import { startLoop } from "./start.ts";
import { stopLoop } from "./stop.ts";
import { expanded } from "./templates.ts";

const RUNNERS: Record<Subcommand, (loop: Loop, args: string) => Promise<void>> = {
  branch: makeBranch,
  tell,
  off: (loop, args) => stopLoop(loop, /^now\b/i.test(args) ? "off-now" : "off"),
  "off-now": (loop) => stopLoop(loop, "off-now"),
};

/** Runs the text if it is a command of the loop, and returns whether it was. */
export async function take(loop: Loop, text: string): Promise<boolean> {
  const [queue, headless] = [service(loop, CommandQueue), service(loop, Headless)];
  const prompt = headless.promptIn(text);
  const [typed, name] = COMMAND.exec(prompt) ?? [];
  const subcommand = SUBCOMMANDS.find((known) => known === name?.toLowerCase());
  if (!typed || isTemplate(loop, typed)) return false;
  const [args, attached] = [prompt.slice(typed.length).trim(), text.slice(0, -prompt.length).trim()];
  const verb = subcommand ?? readVerb(args);
  const stops = STOP_VERBS.some((stop) => stop === verb);
  const { startSignal } = queue;
  const obey = async (): Promise<void> => {
    if (loop.driver.mode.is === "off") loop.store.reread();
    if (name && !subcommand) throw unknownCommand(name);
    if (!stops) headless.refuseUnquoted();
    try {
      if (subcommand) await RUNNERS[subcommand](loop, joinTruthy("\n\n", args, attached));
      else await dispatch(loop, args, attached, startSignal);
    } finally {
      const others = verb !== "help" && nameOthers(loop, stops ? prompt.trim() : undefined);
      if (others && stops) headless.commandEnded(2);
    }
  };
  const done = stops ? queue.atOnce(obey) : queue.inTurn(obey);
  // The terminal UI holds back the next line, which may be a stop, until this returns.
  if (loop.ctx.mode !== "tui") await done;
  await headless.hold(service(loop, Preparation));
  return true;
}

async function dispatch(loop: Loop, args: string, attached: string, signal: AbortSignal): Promise<void> {
  const { pi, display } = loop;
  const command = parseCommand(args);
  const wantsAll = /\ball\b/i.test(args);
  if (command.verb === "help") return display.say(wantsAll ? fullHelp() : SHORT_HELP);
  if (command.verb === "status") return showStatus(loop, wantsAll);
  if (command.verb) return stopLoop(loop, command.verb);
  // After `--`, the user has said that it is a goal.
  const meant = !/(?<!\S)--(?!\S)/.test(args) && commandMeant(command.goal ?? "");
  if (meant) {
    throw new Refusal(`Did you mean ${meant}? Nothing has changed. As a goal: /loop -- ${command.goal}`);
  }
  const rival = addressElsewhere(loop)?.owner;
  if (rival) throw new Refusal(`${runsElsewhere(rival).message} ${FROM_HERE}`);
  if (service(loop, Preparation).running) {
    throw new Refusal("Wait for --prepare to end, or stop it with /loop-off-now.");
  }
  // Pi's completion writes @path, but a name may also begin with that sign.
  const signed = `@${command.options.file}`;
  if (args.includes(signed) && isFile(resolve(loop.ctx.cwd, signed))) command.options.file = signed;
  const typed = joinTruthy("\n\n", attached, command.goal && expanded(pi, command.goal));
  return startLoop(loop, { ...withGoal(typed, command.options), warning: command.warning }, signal);
}

const FROM_HERE = "From here, you can use /loop status, /loop-tell, /loop pause and /loop-off.";
/** Milliseconds that a run gets to begin. */
const STARTING_MS = 1500;

/** Pi also takes piped text that happens to begin with /loop for the command. */
async function takeFromPi(loop: Loop, text: string): Promise<void> {
  if (await loop.take(text)) return;
  loop.pi.sendUserMessage(text);
  await sleep(STARTING_MS);
  await service(loop, Headless).hold(service(loop, Preparation));
}

export function registerCommands(pi: Pi.ExtensionAPI, open: Opener): void {
  const register = (name: string, description: string): void =>
    pi.registerCommand(name, {
      description,
      getArgumentCompletions: name === "loop" ? complete : undefined,
      handler: async (args, ctx) => takeFromPi(await open(ctx), joinTruthy(" ", `/${name}`, args)),
    });
  register("loop", `${COMMANDS.loop} (/loop help)`);
  for (const name of SUBCOMMANDS) register(`loop-${name}`, SUBCOMMAND_HELP[name].description);
}
