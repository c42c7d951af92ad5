// `/loop-off`, `/loop-off-now` and `/loop pause`, for the loop here or in another Pi.
import { deedOf, isOff, Loop, turnOff } from "../../index.ts";
import { own } from "../own.ts";
import { Preparation } from "../prepare.ts";
import { ownAddress } from "../remote/addresses.ts";
import { collect, post, type StopVerb } from "../remote/inbox.ts";
import { Messages } from "../remote/messages.ts";
import { addressee } from "../remote/reach.ts";
import { isPaused } from "../rounds/state.ts";
import { Tasks } from "../tasks.ts";
import { CommandQueue } from "./queue.ts";

export async function stopLoop(loop: Loop, verb: StopVerb): Promise<void> {
  const { ctx, store, display, driver } = loop;
  const wish = verb === "off-now" ? "now" : verb === "pause" ? "pause" : "";
  own(loop, CommandQueue).dropStarts();
  const { elsewhere } = driver.on ? {} : await addressee(loop, `/loop ${verb}`);
  if (elsewhere) {
    await post(elsewhere, { verb });
    return display.say(`The loop in process ${elsewhere.owner.pid} ${deedOf(wish)}.`);
  }
  if (own(loop, Preparation).running) {
    if (wish === "now") ctx.abort();
    return display.say(wish === "now" ? "Stopping --prepare." : "The loop is off. --prepare ends by itself.");
  }
  const paused = isPaused(store.state) && !store.log.damaged;
  if (paused && wish === "pause") return display.say("The loop is already paused.");
  if (isOff(loop) && !paused) return display.say("The loop is already off.");
  own(loop, Tasks).clearFault();
  await turnOff(loop, wish);
}

/** Obeys what other Pis have sent. Messages come first, so that an ending can quote them. */
export function hookInbox(loop: Loop): void {
  const messages = own(loop, Messages);
  loop.events.on("beat", () => {
    const commands = collect(ownAddress(loop.ctx, loop.store.state.owner));
    for (const command of commands) if ("text" in command) messages.add(command.text);
    for (const command of commands) {
      if ("verb" in command) void own(loop, CommandQueue).atOnce(() => stopLoop(loop, command.verb));
    }
    messages.deliver();
  });
}
