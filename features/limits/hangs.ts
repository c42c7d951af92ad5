// --step-timeout: cuts off a tool call that hangs, a request that brings nothing new, and calls that go in a circle.
import * as Ai from "@earendil-works/pi-ai";
import * as Pi from "@earendil-works/pi-coding-agent";
import { abortKeepingQueue, type HintRow, Loop, LoopPart, type Options } from "../../index.ts";
import { OPTIONS } from "../options/table.ts";
import { type Repeat, Repeats } from "../rounds/sameness.ts";
import type { Call } from "../rounds/work.ts";
import { service } from "../util/service.ts";
import { writeDuration } from "../util/text.ts";

/** Seconds that a shell call gets beyond its own timeout. */
const OWN_TIMEOUT_GRACE = 2;
/** So many calls in a row that bring nothing new end a run. */
const CIRCLING_CALLS = 50;

export const HANG_HINTS = {
  hung: {
    says: "A tool call hung and was aborted. Pick up where you stopped, and do not run it that way again.",
    when: ({ cut }) => cut === "hung",
    counts: "hung tool",
  },
  repeating: {
    says: "You made the same call with the same result many times, or went round in a circle of such calls, and were cut short.",
    when: ({ cut }) => cut === "repeating",
  },
} satisfies Record<string, HintRow>;

declare module "../../index.ts" {
  interface Cuts {
    hangs: "hung" | "repeating";
  }
  interface Hints {
    hangs: keyof typeof HANG_HINTS;
  }
}

/** Seconds until a call counts as hung. Only of Pi's shell tools is the unit of `timeout` known. */
export function stepTimeout(options: Options, name = "", { timeout }: Call["args"] = {}): number {
  const allowed = options["step-timeout"] ?? OPTIONS["step-timeout"].default;
  const asked = ["bash", "powershell"].includes(name) && Number(timeout);
  return asked ? Math.max(allowed, asked + OWN_TIMEOUT_GRACE) : allowed;
}

interface Dialog {
  since: number;
  title?: string;
}

/**
 * Whether a piece of a stream is progress. White space and empty pieces are not, and a gateway's keep-alives never get
 * here.
 */
export function bringsSomething(event: Ai.AssistantMessageEvent): boolean {
  return !("delta" in event) || event.delta.trim() !== "";
}

/** Follows the open tool calls, request and dialog of Pi's run, and tells when one of them hangs. */
export class HangDetector extends LoopPart {
  dialog?: Dialog;
  repeats = new Repeats();
  /** How often the latest call to end has repeated earlier ones. */
  ended?: Repeat;
  /** The error of a reply that brought nothing new for too long. */
  stalled?: string;
  private readonly calls = new Map<string, { name: string; args: Call["args"]; startedAt: number }>();
  /** The open request, and when it last brought something new. */
  private request?: { for: "reply" | "summary"; at: number };
  /** Requests that were given up: summaries ever, and replies since the last that came. */
  private readonly stalls = { reply: 0, summary: 0 };

  /** Forgets all open calls and requests, as a run begins or ends. */
  clear(): void {
    this.calls.clear();
    this.repeats = new Repeats();
    this.request = this.ended = this.stalled = undefined;
  }

  toolStarted({ toolCallId, toolName: name, args, parentToolCallId }: Pi.ToolExecutionStartEvent): void {
    if (parentToolCallId) return;
    this.calls.set(toolCallId, { name, args: (args ?? {}) as Call["args"], startedAt: performance.now() });
  }

  /** A tool that reports progress, as a subagent does, is not hung. A shell command may print for ever. */
  toolProgressed({ toolCallId }: Pi.ToolExecutionUpdateEvent): void {
    const call = this.calls.get(toolCallId);
    if (call && typeof call.args.command !== "string") call.startedAt = performance.now();
  }

  /** The call that has been open longest. */
  get openCall(): Pick<Call, "name" | "args"> | undefined {
    return this.calls.values().next().value;
  }

  toolEnded(event: Pi.ToolExecutionEndEvent): void {
    const { args } = this.calls.get(event.toolCallId) ?? {};
    if (!args) return;
    this.calls.delete(event.toolCallId);
    const call = { name: event.toolName, args, result: event.result?.content ?? [], failed: event.isError };
    this.ended = this.repeats.add(call);
    if (this.ended.circling >= CIRCLING_CALLS) this.loop.driver.cut("repeating");
  }

  /** Records that a dialog has opened or closed. Time in a dialog is the user's, and does not count against any call. */
  dialogChanged(dialog?: Dialog): void {
    const open = this.dialog ? Date.now() - this.dialog.since : 0;
    for (const call of this.calls.values())
      call.startedAt = Math.min(call.startedAt + open, performance.now());
    this.dialog = dialog;
  }

  isHung(options: Options): boolean {
    const late = [...this.calls.values()].some(
      ({ name, args, startedAt }) => performance.now() - startedAt > stepTimeout(options, name, args) * 1000,
    );
    return late && !this.dialog;
  }

  /** Records that a request has begun or brought something new. With no argument, it has ended. */
  expect(what?: "reply" | "summary"): void {
    this.request = what && { for: what, at: performance.now() };
  }

  replied({ stopReason }: Ai.AssistantMessage): void {
    this.request = undefined;
    if (stopReason === "error" || stopReason === "aborted") return;
    this.stalls.reply = 0;
    // Several rounds can be one run of Pi's. Repeats from round to round are left to the slowdown of idle rounds.
    if (stopReason === "stop") this.repeats.roundEnded();
  }

  /**
   * Gives up a request that has brought nothing new for too long, since a gateway's keep-alives would hold it open for
   * ever. A model may also think in silence, and Pi does not show a summary's stream, so each request that is given up
   * doubles the time for the next.
   */
  abortIfStalled(options: Options): void {
    const { request, dialog } = this;
    if (!request || dialog) return;
    const allowed = stepTimeout(options) * 2 ** this.stalls[request.for];
    if (performance.now() - request.at < allowed * 1000) return;
    this.stalls[request.for]++;
    const text = `The model sent nothing new for ${writeDuration(allowed)} (--step-timeout), so its ${request.for} timed out.`;
    if (request.for === "reply") this.stalled = text;
    else this.loop.display.warn(text);
    this.request = undefined;
    if (!this.loop.tracker.cut("error")) abortKeepingQueue(this.loop);
  }
}

export function hookHangs(loop: Loop): void {
  const { pi, store, driver, events } = loop;
  const steps = service(loop, HangDetector);
  pi.on("agent_start", () => steps.clear());
  pi.on("agent_settled", () => steps.clear());
  pi.on("context_with_system", () => steps.expect("reply"));
  pi.on("message_update", ({ assistantMessageEvent: event }) => {
    if (bringsSomething(event)) steps.expect("reply");
  });
  pi.on("message_end", ({ message }) => {
    if (message.role !== "assistant") return undefined;
    steps.replied(message);
    const errorMessage = steps.stalled;
    return errorMessage ? { message: { ...message, stopReason: "error" as const, errorMessage } } : undefined;
  });
  pi.on("tool_execution_start", (event) => steps.toolStarted(event));
  pi.on("tool_execution_update", (event) => steps.toolProgressed(event));
  pi.on("tool_execution_end", (event) => steps.toolEnded(event));
  pi.on("ui_prompt_start", ({ title }) => steps.dialogChanged({ since: Date.now(), title }));
  pi.on("ui_prompt_end", () => steps.dialogChanged());
  pi.on("session_before_compact", () => steps.expect("summary"));
  pi.on("session_compact", () => steps.expect());
  pi.on("session_compact_failed", () => steps.expect());
  events.on("heartbeat", () => {
    if (steps.isHung(store.state.options)) driver.cut("hung");
    steps.abortIfStalled(store.state.options);
  });
}
