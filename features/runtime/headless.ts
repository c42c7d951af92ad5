// Print mode: keeps Pi alive while the loop runs, and gives the exit code.
import * as fs from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import * as Ai from "@earendil-works/pi-ai";
import * as Pi from "@earendil-works/pi-coding-agent";
import {
  attempt,
  COMMAND,
  CREDIT,
  errorKind,
  errorText,
  exitWith,
  isDisposed,
  isPiItself,
  LIMIT,
  Loop,
  LoopPart,
  type Message,
  PI_PRINT,
  readReset,
  Refusal,
  statusIn,
} from "../../index.ts";
import { service } from "../util/service.ts";
import { shellWord } from "../util/text.ts";
import { HEADLESS_TRIES } from "./tasks.ts";

/** The longest wait, in seconds, that Node's timers take. */
export const LONGEST_TIMER = 2_000_000;
/** With status 429, only this says that the account is empty: rate limits also point to billing pages. */
const NO_QUOTA = /insufficient.(?:funds|quota|balance|credit)/i;

declare module "../../index.ts" {
  interface Facts {
    headless?: boolean;
    unreachable?: boolean; // This process has never reached the model, and is not likely to.
  }
}

/** The prompts on Pi's command line. Pi does not tell an extension how it was started. */
function promptsAtStart(): string[] {
  return Pi.parseArgs(isPiItself() ? process.argv.slice(2) : []).messages;
}

/** Ends print mode with this code. Pi shuts down in good order only on SIGTERM, and has no handler for SIGINT. */
function quitWith(code: number): void {
  exitWith(code);
  process.emit("SIGTERM");
}

/** Whether this error, in a process that has never reached the model, is one that waiting will not cure. */
export function isHopeless(message: Ai.AssistantMessage, httpStatus?: number): boolean {
  if (message.stopReason !== "error") return false;
  const [kind, text] = [errorKind(message, httpStatus), errorText(message)];
  if (kind !== "limit") return kind !== "overflow";
  const status = httpStatus ?? statusIn(text);
  const unpaid =
    status === 429 ? NO_QUOTA.test(text) : status === 402 || (CREDIT.test(text) && !LIMIT.test(text));
  return unpaid && !readReset(text, message.timestamp);
}

export const isGone = ({ ctx, driver }: Loop): boolean => driver.mode.is === "closed" || isDisposed(ctx);

/** Keeps the exit code, and what is known of how Pi was started. */
export class Headless extends LoopPart {
  private ofCommand?: number;
  private ofEnding = 0;
  private beforeReply = "";
  /** The prompt on Pi's command line, until it has come. */
  private firstPrompt?: string;
  /** The whole command, if the user left out its quotes and the shell has split it into several prompts. */
  private unquoted?: string;
  /** Requests that have failed since this process began; undefined once the provider was reached. */
  private failedFromStart?: number = 0;

  get unreachable(): boolean {
    return (this.failedFromStart ?? 0) >= HEADLESS_TRIES;
  }

  piStarted(): void {
    const messages = promptsAtStart();
    const [first = "", second = "/"] = messages;
    this.firstPrompt = first;
    const split = !this.loop.ctx.hasUI && COMMAND.exec(first)?.[0] === first && !second.startsWith("/");
    if (split) this.unquoted = messages.join(" ");
  }

  refuseUnquoted(): void {
    if (this.unquoted)
      throw new Refusal(`Put the whole command in quotes: ${PI_PRINT} ${shellWord(this.unquoted)}`);
  }

  /** What the user typed. Piped text and @files stand in front of it. */
  promptIn(text: string): string {
    const { firstPrompt } = this;
    this.firstPrompt = undefined;
    return firstPrompt && text.endsWith(firstPrompt) ? firstPrompt : text;
  }

  replied(message: Message): void {
    if (message.role !== "assistant" || message.stopReason === "aborted" || !this.loop.driver.on) return;
    const failed = this.failedFromStart;
    this.failedFromStart =
      failed !== undefined && isHopeless(message, this.loop.tracker.run.status) ? failed + 1 : undefined;
  }

  /** Sets the exit code of a command. With no code, that of the loop's ending counts. */
  commandEnded(code: number | undefined): void {
    this.ofCommand = code;
  }

  /** `beforeReply` goes to stdout before the last reply, if Pi prints that. */
  loopEnded(code: number, beforeReply: string): void {
    this.ofEnding = code;
    this.beforeReply = beforeReply;
  }

  /**
   * Keeps print mode alive until the loop ends. Pi would exit as soon as the command returns, and first print the last
   * reply, however old.
   */
  async hold(otherWork: { running: boolean }): Promise<void> {
    const { ctx, store, driver, openedAt } = this.loop;
    if (isDisposed(ctx) || ctx.hasUI) return;
    const interrupt = (): void => quitWith(130);
    if (isPiItself()) process.once("SIGINT", interrupt);
    while (!isGone(this.loop) && (driver.on || otherWork.running || !ctx.isIdle())) await sleep(50);
    process.off("SIGINT", interrupt);
    if (driver.mode.is !== "off" || !isPiItself()) return;
    const code = this.ofCommand ?? this.ofEnding;
    const { timestamp = Infinity, stopReason } = store.lastReply() ?? {};
    // For a reply that a limit has cut, Pi would print "This operation was aborted" after the ending.
    const oldReply = ctx.mode === "print" && (timestamp < openedAt || stopReason === "aborted");
    // Pi turns what an extension writes to process.stdout over to stderr.
    if (ctx.mode === "print" && !oldReply) attempt(() => fs.writeSync(1, this.beforeReply));
    this.beforeReply = "";
    if (!this.unquoted && (!oldReply || promptsAtStart().length > 1)) return exitWith(code);
    quitWith(code);
    await sleep(LONGEST_TIMER * 1000);
  }
}

export function hookHeadless(loop: Loop): void {
  loop.pi.on("message_end", ({ message }) => service(loop, Headless).replied(message));
}
