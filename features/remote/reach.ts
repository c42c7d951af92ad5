// Decides which loop a command is for: this session's, or another in the folder.
import { dirname } from "node:path";
import {
  entriesIn,
  foldAll,
  isDisposed,
  isOtherLivePi,
  joined,
  type Log,
  Loop,
  oneLine,
  Refusal,
} from "../../index.ts";
import { isPaused } from "../rounds/state.ts";
import { shellWord, SUBJECT } from "../text.ts";
import {
  type Address,
  addressBook,
  latestLoop,
  ownAddress,
  ownerElsewhere,
  runningLoops,
} from "./addresses.ts";

/** The loop that a command is for, and the other process that runs it, if one does. */
interface Addressee {
  log: Log;
  elsewhere?: Address;
}

const hasLoop = ({ store }: Loop): boolean => Boolean(store.state.goal) || store.log.damaged;
const logAt = ({ features }: Loop, { file }: Address): Log => foldAll(entriesIn(file), features);

/**
 * A session that has never had a loop stands for the one that runs in this folder. If none does,
 * a command that only `reads` is for the latest.
 */
export async function addressee(loop: Loop, command: string, { reads = false } = {}): Promise<Addressee> {
  const { ctx, store, display, driver } = loop;
  const owner = driver.on ? undefined : ownerElsewhere(loop);
  const here = {
    log: { ...store.current(), state: store.state },
    elsewhere: owner && ownAddress(ctx, owner),
  };
  if (owner || hasLoop(loop)) return here;
  const running = runningLoops(ctx);
  if (running.length > 1) {
    const list = running.map((address) => describeLoop(loop, address, command));
    throw new Refusal(
      joined("\n", "Several loops run in this folder, so nothing was done. Choose one:", ...list),
    );
  }
  const address = running[0] ?? (await latestLoop(ctx));
  if (!address) return here;
  const which = running[0] ? "the one that runs in this folder" : "this folder's latest";
  const lead = running[0] || reads ? `This goes to ${which}` : `None runs here. This is ${which}`;
  display.warn(`This session has no loop. ${lead}: ${describeLoop(loop, address, command)}`);
  return running[0] || reads ? { log: logAt(loop, address), elsewhere: running[0] } : here;
}

export function nameOthers(loop: Loop, command: string): void {
  const running = hasLoop(loop) && !isDisposed(loop.ctx) ? runningLoops(loop.ctx) : [];
  const list = running.map((address) => describeLoop(loop, address, command));
  if (list.length === 0) return;
  loop.display.warn(joined("\n", "That was for this session only. Also in this folder:", ...list));
}

/** A loop's goal and state, and how to give it a command. */
function describeLoop(loop: Loop, address: Address, command: string): string {
  const { file, owner } = address;
  const { state } = logAt(loop, address);
  const stands = isPaused(state) ? "paused" : state.phase === "off" ? "off" : "interrupted, and still on";
  const runs = isOtherLivePi(owner) ? `running in process ${owner.pid}` : stands;
  const session = file.startsWith(dirname(addressBook())) ? owner.session : shellWord(file);
  const how = file.endsWith(".jsonl") && `  pi -p --session ${session} ${shellWord(command)}`;
  return joined("\n", `"${oneLine(state.goal, SUBJECT)}" (${runs})`, how);
}
