// `/loop-off`, `/loop-off-now` and `/loop pause`, for the loop here or in another Pi.
import { setTimeout as sleep } from "node:timers/promises";
import { isOff, isUrgent, Loop, type State, turnOff } from "../../index.ts";
import { Registration } from "../remote/addresses.ts";
import { stopAllDormant } from "../remote/dormant.ts";
import { collect, post, type StopVerb } from "../remote/inbox.ts";
import { Messages } from "../remote/messages.ts";
import { addressee, hasLoop, refuseStopInWrongFolder } from "../remote/reach.ts";
import { isPaused } from "../rounds/state.ts";
import { Tasks } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";
import { Preparation } from "./prepare.ts";
import { CommandQueue } from "./queue.ts";

const CLOSING_MS = 5000;

function effectOf(wish: State["wish"]): string {
  return wish === "now" ? "stops at once" : `${wish ? "pauses" : "stops"} after this round`;
}

export async function stopLoop(loop: Loop, verb: StopVerb): Promise<void> {
  const { ctx, store, display, driver } = loop;
  const wish = verb === "off-now" ? "now" : verb === "pause" ? "pause" : "";
  service(loop, CommandQueue).dropStarts();
  const [preparation, command] = [service(loop, Preparation), `/loop ${verb}`];
  if (preparation.running) {
    ctx.abort();
    return display.say("Stopping --prepare.");
  }
  const { elsewhere } = driver.on ? {} : addressee(loop, command);
  if (elsewhere) {
    await post(elsewhere, { verb });
    const deed = elsewhere.stands === "preparing" ? "stops its --prepare" : effectOf(wish);
    display.say(`The loop in process ${elsewhere.owner.pid} ${deed}.`);
  }
  const foundDormant = !hasLoop(loop) && (await stopAllDormant(loop, verb));
  if (elsewhere || foundDormant) return;
  if (!hasLoop(loop)) refuseStopInWrongFolder(loop, command);
  const paused = isPaused(store.state) && !store.log.damaged;
  if (paused && wish === "pause") return display.say("The loop is already paused.");
  if (isOff(loop) && !paused) return display.say("The loop is already off.");
  if (!driver.on && store.state.phase === "running" && wish !== "pause") {
    store.update((state) => ({ ...state, stoppedWhileDown: true }));
  }
  // Between two rounds a stop is at once, and waits for no check.
  if (driver.on && !store.state.open) store.update((state) => ({ ...state, finalCheckDone: true }));
  service(loop, Tasks).clearFault();
  await turnOff(loop, wish);
  // If little is left to do, the answer should say that the loop is off.
  const deadline = Date.now() + CLOSING_MS;
  while (driver.on && (wish === "now" || isUrgent(driver.advance())) && Date.now() < deadline)
    await sleep(20);
  if (driver.on) display.say(`The loop ${effectOf(wish)}. /loop keeps it going.`);
}

/** Obeys what other Pis have sent. Messages come first, so that an ending can quote them. */
export function hookInbox(loop: Loop): void {
  const messages = service(loop, Messages);
  loop.events.on("heartbeat", () => {
    const { address } = service(loop, Registration);
    const commands = address ? collect(address) : [];
    for (const command of commands) if ("text" in command) messages.add(command.text);
    for (const command of commands) {
      if ("verb" in command) void service(loop, CommandQueue).atOnce(() => stopLoop(loop, command.verb));
    }
    // A limit that has just been reached goes before a message.
    loop.driver.advance();
    messages.deliver();
  });
}
