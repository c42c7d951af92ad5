// Decides which loop a command is for: this session's, or another of the project.
import { dirname } from "node:path";
import {
  type Address,
  addressBook,
  entriesIn,
  foldAll,
  isDisposed,
  joinTruthy,
  type Log,
  Loop,
  oneLine,
  PI_PRINT,
  Refusal,
} from "../../index.ts";
import { isBelow, isSamePath, trueName, withSlashes } from "../util/files.ts";
import { shellWord, SUBJECT } from "../util/text.ts";
import {
  addressElsewhere,
  isRunning,
  loopsMeantInstead,
  otherLoops,
  type Standing,
  standingOf,
} from "./addresses.ts";

/** The loop that a command is for, and the other process that runs it, if one does. */
interface Addressee {
  log: Log;
  elsewhere?: Address;
}

export const hasLoop = ({ store }: Loop): boolean => Boolean(store.state.goal) || store.log.damaged;
export const logAt = ({ features }: Loop, { file }: Address): Log => foldAll(entriesIn(file), features);

/** The loops whose Pi is down, and whose session says that they have one of these standings. */
export function dormantAmong(loop: Loop, addresses: Address[], ...standings: Standing[]): Address[] {
  return addresses.filter((address) => {
    if (address.stands === "off" || isRunning(address)) return false;
    const { state, damaged } = logAt(loop, address);
    return !damaged && standings.includes(standingOf(state));
  });
}

/**
 * Finds the loop that a command is for. In a session that has never had one, that is the loop which runs in the
 * project. If none runs, a command that only `reads` is for the latest.
 */
export function addressee(loop: Loop, command: string, { reads = false } = {}): Addressee {
  const { store, display, driver } = loop;
  const here = {
    log: { ...store.current(), state: store.state },
    elsewhere: driver.on ? undefined : addressElsewhere(loop),
  };
  if (here.elsewhere || hasLoop(loop)) return here;
  const known = otherLoops(loop.ctx);
  const running = known.filter(isRunning);
  if (running.length > 1) {
    throw new Refusal(
      `Several loops run in this folder, so nothing was done. Choose one:\n${describeLoops(loop, running, command)}`,
    );
  }
  const address = running[0] ?? known[0];
  if (!address) return here;
  const which = running[0] ? "the one that runs in this folder" : "the latest one of this folder";
  const lead =
    running[0] || reads ? `This goes to ${which}` : `No loop runs in this folder. Here is ${which}`;
  display.warn(`This session has no loop. ${lead}: ${describeLoops(loop, [address], command)}`);
  return running[0] || reads ? { log: logAt(loop, address), elsewhere: running[0] } : here;
}

/** Names the other loops that run, and after a stop those that may come back too. Says whether there are any. */
export function nameOthers(loop: Loop, stop?: string): boolean {
  const all = hasLoop(loop) && !isDisposed(loop.ctx) ? otherLoops(loop.ctx) : [];
  const others = [...all.filter(isRunning), ...(stop ? dormantAmong(loop, all, "on") : [])];
  if (others.length === 0) return false;
  const list = describeLoops(loop, others, stop ?? "/loop status");
  loop.display.warn(`That command was for this session only. Also in this folder:\n${list}`);
  return true;
}

/** In a project that has never had a loop, a stop was meant for one that runs elsewhere, and must not pass for a success. */
export function refuseStopInWrongFolder(loop: Loop, command: string): void {
  const meant = loopsMeantInstead(loop.ctx);
  if (meant.length === 0) return;
  throw new Refusal(
    `This project has never had a loop, so nothing was stopped. Still running elsewhere:\n${describeLoops(loop, meant, command)}`,
  );
}

const STANDINGS: Record<Standing, string> = {
  on: "interrupted, and still on",
  paused: "paused",
  preparing: "off",
  off: "off",
};

/** Each loop's goal and state, and how to give it a command. */
export function describeLoops(loop: Loop, addresses: Address[], command: string): string {
  const lines = addresses.flatMap((address) => {
    const { cwd, file, owner } = address;
    const { state } = logAt(loop, address);
    const stands = isRunning(address) ? `running in process ${owner.pid}` : STANDINGS[standingOf(state)];
    const isHere = isSamePath(cwd, loop.ctx.cwd);
    const byId = isHere && isBelow(trueName(dirname(addressBook())), trueName(file));
    const session =
      file.endsWith(".jsonl") && `--session ${shellWord(byId ? owner.session : withSlashes(file))}`;
    const how =
      address.lone && isRunning(address)
        ? "  It runs from index.ts alone, so type the command in that Pi."
        : joinTruthy(" ", `  ${PI_PRINT}`, session, shellWord(command));
    const where = !isHere && `in ${withSlashes(cwd)}`;
    const lead = joinTruthy(
      " ",
      state.goal ? `"${oneLine(state.goal, SUBJECT)}"` : "An unsaved loop",
      `(${joinTruthy(", ", stands, where)})`,
    );
    return [lead, session || address.lone ? how : `  In its folder: ${how.trim()}`];
  });
  return joinTruthy("\n", ...lines);
}
