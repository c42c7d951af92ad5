// Decides which loop a command is for: this session's, or another of the project.
import { dirname } from "node:path";
import { entriesIn, foldAll, isDisposed, joined, type Log, Loop, oneLine, Refusal } from "../../index.ts";
import { latestWithoutAddress } from "../older.ts";
import { shellWord, SUBJECT } from "../text.ts";
import {
  type Address,
  addressBook,
  addressElsewhere,
  isRunning,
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

/** The project's other loops, the latest first. Only where none has an address is a session searched for one. */
export async function knownLoops({ ctx }: Loop): Promise<Address[]> {
  const listed = otherLoops(ctx);
  const stored = listed.length > 0 ? undefined : await latestWithoutAddress(ctx);
  return stored ? [stored] : listed;
}

/** Those whose Pi is down, and whose session says one of these. */
export function dormantAmong(loop: Loop, addresses: Address[], ...standings: Standing[]): Address[] {
  return addresses.filter((address) => {
    if (address.stands === "off" || isRunning(address)) return false;
    const { state, damaged } = logAt(loop, address);
    return !damaged && standings.includes(standingOf(state));
  });
}

/**
 * A session that has never had a loop stands for the one that runs in the project. If none does,
 * a command that only `reads` is for the latest.
 */
export async function addressee(loop: Loop, command: string, { reads = false } = {}): Promise<Addressee> {
  const { store, display, driver } = loop;
  const here = {
    log: { ...store.current(), state: store.state },
    elsewhere: driver.on ? undefined : addressElsewhere(loop),
  };
  if (here.elsewhere || hasLoop(loop)) return here;
  const known = await knownLoops(loop);
  const running = known.filter(isRunning);
  if (running.length > 1) {
    throw new Refusal(
      `Several loops run in this folder, so nothing was done. Choose one:\n${describeLoops(loop, running, command)}`,
    );
  }
  const address = running[0] ?? known[0];
  if (!address) return here;
  const which = running[0] ? "the one that runs in this folder" : "this folder's latest";
  const lead = running[0] || reads ? `This goes to ${which}` : `None runs here. This is ${which}`;
  display.warn(`This session has no loop. ${lead}: ${describeLoops(loop, [address], command)}`);
  return running[0] || reads ? { log: logAt(loop, address), elsewhere: running[0] } : here;
}

/** Names the other loops that run, and after a stop those that may come back too. Says whether there are any. */
export function nameOthers(loop: Loop, stop?: string): boolean {
  const all = hasLoop(loop) && !isDisposed(loop.ctx) ? otherLoops(loop.ctx) : [];
  const others = [...all.filter(isRunning), ...(stop ? dormantAmong(loop, all, "on") : [])];
  if (others.length === 0) return false;
  const list = describeLoops(loop, others, stop ?? "/loop status");
  loop.display.warn(`That was for this session only. Also in this folder:\n${list}`);
  return true;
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
    const byId = cwd === loop.ctx.cwd && file.startsWith(dirname(addressBook()));
    const how = `  pi -p --session ${shellWord(byId ? owner.session : file)} ${shellWord(command)}`;
    return [`"${oneLine(state.goal, SUBJECT)}" (${stands})`, file.endsWith(".jsonl") && how];
  });
  return joined("\n", ...lines);
}
