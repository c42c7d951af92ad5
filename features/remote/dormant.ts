// Stops a loop whose Pi is down, so that it does not come back.
import { setTimeout as sleep } from "node:timers/promises";
import * as Pi from "@earendil-works/pi-coding-agent";
import { type Address, isOtherLivePi, Loop, oneLine, type State, STATE_ENTRY } from "../../index.ts";
import { SUBJECT } from "../util/text.ts";
import { otherLoops, replaceAddress, type Standing, standingOf } from "./addresses.ts";
import { post, type StopVerb } from "./inbox.ts";
import { dormantAmong, logAt } from "./reach.ts";

/** Time for a Pi that had read its session before the stop to take the loop over. */
const STARTING_UP_MS = 300;

/** Stores a stop in the loop's session. The next Pi to open that session completes it. */
async function stopDormant(loop: Loop, address: Address, verb: StopVerb): Promise<void> {
  const { state } = logAt(loop, address);
  const record: Partial<State> =
    verb === "pause"
      ? { phase: "stopping", wish: "pause" }
      : { phase: "stopping", wish: "now", stoppedWhileDown: state.phase === "running" };
  Pi.SessionManager.open(address.file).appendCustomEntry(STATE_ENTRY, record);
  await sleep(STARTING_UP_MS);
  const { state: now } = logAt(loop, address);
  const goal = `"${oneLine(state.goal, SUBJECT)}"`;
  if (isOtherLivePi(now.owner)) await post({ ...address, owner: now.owner }, { verb });
  else if (now.phase === "running")
    throw new Error(`The stop of ${goal} could not be stored in ${address.file}.`);
  else replaceAddress({ ...address, stands: standingOf(now) });
  loop.display.say(`The loop ${goal}, whose Pi is down, is now ${verb === "pause" ? "paused" : "off"}.`);
}

/** Stops every loop of the project whose Pi is down, and returns whether there were any. */
export async function stopAllDormant(loop: Loop, verb: StopVerb): Promise<boolean> {
  const standings: Standing[] = verb === "pause" ? ["on"] : ["on", "paused"];
  const dormant = dormantAmong(loop, otherLoops(loop.ctx), ...standings);
  await Promise.all(dormant.map((address) => stopDormant(loop, address, verb)));
  return dormant.length > 0;
}

/**
 * Whether this `/loop` must start nothing, because the user stopped the loop while its Pi was down. A supervisor such
 * as systemd repeats its command without knowing of the stop. That holds once.
 */
export function honoursStopWhileDown({ ctx, store, display }: Loop, typed?: string): boolean {
  const { stoppedWhileDown, goal } = store.state;
  if (ctx.hasUI || !stoppedWhileDown || (typed ?? goal) !== goal) return false;
  store.update((state) => ({ ...state, stoppedWhileDown: false }));
  store.save();
  display.say(
    "The loop stays off: you stopped it while its Pi was down. The same command, given again, starts it anew.",
  );
  return true;
}
