// /loop-tell, and other messages of the user's to a loop that is on.
import * as Ai from "@earendil-works/pi-ai";
import {
  FILLER,
  joinTruthy,
  LONGEST_GOAL,
  Loop,
  LoopPart,
  type Message,
  oneLine,
  Refusal,
  STOP_WORDS,
} from "../../index.ts";
import { logLine } from "../runtime/notices.ts";
import { service } from "../util/service.ts";
import { addressElsewhere } from "./addresses.ts";
import { post } from "./inbox.ts";
import { addressee } from "./reach.ts";

/** Characters of the longest message that may be meant as a stop. */
const SHORT_MESSAGE = 120;
const MESSAGE_HINT = "A message does not stop the loop. /loop-off does.";

export async function tell(loop: Loop, text: string): Promise<void> {
  const { display, driver } = loop;
  if (!text) throw new Refusal("/loop-tell takes the text of a message.");
  if (text.length > LONGEST_GOAL) throw new Refusal("The message is over 100,000 characters.");
  if (driver.on) return service(loop, Messages).add(text);
  const { elsewhere } = addressee(loop, "/loop-tell <text>");
  if (!elsewhere) throw new Refusal("No loop is running on this session, so nothing was sent.");
  if (elsewhere.stands === "preparing") throw new Refusal("--prepare takes no message, so nothing was sent.");
  await post(elsewhere, { text });
  const taken = `The loop in process ${elsewhere.owner.pid} has your message.`;
  display.say(joinTruthy(" ", taken, asksToStop(text) && MESSAGE_HINT));
}

/** Whether a short message asks the loop to end. "Stop using tabs" does not. */
export function asksToStop(text: string): boolean {
  const verb = `${STOP_WORDS}|pause|shut ?down|(?:wrap|finish)(?: \\w+)? up|enough|that.?s all|we.?re done`;
  const rest = `${FILLER}(?: here| there| working| for \\w+)*(?: *(?:[.,;!?…]|$)| (?:and|after|when|once)\\b)`;
  return text.length <= SHORT_MESSAGE && new RegExp(`(?<!the )\\b(?:${verb})${rest}`, "i").test(text);
}

/** Holds the user's messages until they have reached the model. */
export class Messages extends LoopPart {
  /** The messages given with /loop-tell, until they are in the conversation. */
  private told: { text: string; sent?: boolean }[] = [];
  private askedToStop = false;

  add(text: string): void {
    this.told.push({ text });
  }

  /** Sends the next message, unless Pi is compacting between two runs and would refuse it. */
  deliver(): void {
    const { pi, ctx, driver, tracker } = this.loop;
    const message = this.told.find(({ sent }) => !sent);
    if (!message || !driver.on || !(ctx.isIdle() || tracker.run.started)) return;
    message.sent = true;
    logLine(this.loop, `Told: ${oneLine(message.text)}`);
    driver.userSpoke();
    pi.sendUserMessage(message.text, { deliverAs: "steer" });
  }

  /** Records that a message has entered the conversation. Another extension may have changed its text. */
  passed(message: Message): void {
    const { ctx, store, display, driver } = this.loop;
    if (message.role === "assistant" && this.askedToStop) {
      this.askedToStop = false;
      if (driver.on && store.state.phase === "running") display.say(MESSAGE_HINT);
    }
    if (message.role !== "user") return;
    const said = Ai.contentText(message.content);
    this.askedToStop ||= driver.on && asksToStop(said);
    this.told = this.told.filter(({ text, sent }) => !sent || (text !== said && ctx.hasPendingMessages()));
  }

  /** Drops the messages that the model has not had, and returns a text that quotes them. */
  undelivered(): string {
    return joinTruthy("\n", ...this.told.splice(0).map(({ text }) => `Not delivered to the model: ${text}`));
  }
}

export function hookMessages(loop: Loop): void {
  const { pi, display, driver } = loop;
  const messages = service(loop, Messages);
  pi.on("message_end", ({ message }) => messages.passed(message));
  pi.on("input", ({ source }) => {
    const { pid } = (source !== "extension" && !driver.on && addressElsewhere(loop)?.owner) || {};
    if (!pid) return;
    display.warn(`The loop, in process ${pid}, does not see this. To reach it, use /loop-tell <text>.`);
  });
  pi.on("session_shutdown", ({ reason }) => {
    const lost = messages.undelivered();
    if (lost) display[reason === "quit" ? "farewell" : "warn"](lost);
  });
}
