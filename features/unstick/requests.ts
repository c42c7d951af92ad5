// --unstick within a round: cuts it short when it repeats itself, and changes what is requested.
import * as Ai from "@earendil-works/pi-ai";
import { isInstruction, Loop, type Message, NO_REPLY, type State, statusIn } from "../../index.ts";
import { ChangeRecord } from "../changes/record.ts";
import { HangDetector } from "../limits/hangs.ts";
import { unsticks } from "../options/table.ts";
import type { Patch } from "../rounds/state.ts";
import { service } from "../util/service.ts";
import { isChallenged } from "../verify/state.ts";
import { feedStream, isDegenerate, NEW_STREAM, REPEATS, runDetector, STREAM } from "./detectors.ts";
import { PENALTY } from "./escalation.ts";

/** Follows the reply that is streaming, and tells when it repeats itself without end. */
class Repetition {
  private stream = NEW_STREAM;
  private runs = runDetector(STREAM.run);

  isDegenerate(event: Ai.AssistantMessageEvent): boolean {
    if (event.type.endsWith("_start")) {
      this.stream = NEW_STREAM;
      this.runs = runDetector(event.type === "toolcall_start" ? STREAM.dataRun : STREAM.run);
    }
    if (!("delta" in event)) return false;
    if (event.type !== "toolcall_delta") this.stream = feedStream(this.stream, event.delta);
    return this.runs(event.delta) || isDegenerate(this.stream);
  }
}

/** A weak model copies its own replies, so it is not shown those that were a whole round without a tool call. */
export function withoutToollessReplies(messages: Message[], { options }: State): Message[] {
  if (!unsticks(options)) return messages;
  return messages.map((message, i) => {
    if (message.role !== "assistant" || !isInstruction(messages[i - 1])) return message;
    return message.content.some(({ type }) => type === "toolCall")
      ? message
      : { ...message, content: [NO_REPLY] };
  });
}

/** A request's body, as far as this feature reads it. */
interface Payload {
  tools?: unknown[];
  thinking?: { type?: string };
  config?: { tools?: unknown[] };
}

/** The fields that make a request answer with a tool call, where its API has any. */
function requiringCall(api: string, { tools, thinking, config }: Payload): object {
  if (config?.tools?.length)
    return { config: { ...config, toolConfig: { functionCallingConfig: { mode: "ANY" } } } };
  if (!tools?.length) return {};
  if (/openai|responses/.test(api)) return { tool_choice: "required" };
  const thinks = thinking && thinking.type !== "disabled";
  return api === "anthropic-messages" && !thinks ? { tool_choice: { type: "any" } } : {};
}

function unstickingPayload({ driver, store, tracker, ctx }: Loop, payload: Payload): object | undefined {
  const { options, iteration, toolless, penaltyUntil, unforced, loan, failure, needs } = store.state;
  // Whatever its status, an error that comes again may be about these fields.
  if (!driver.on || !unsticks(options) || loan || (failure?.repeats ?? 0) > 1) return undefined;
  const api = ctx.model?.api ?? "";
  const isAsked = needs || isChallenged(store.state);
  const forces =
    driver.mode.is === "round" && toolless > 0 && !isAsked && tracker.tools.count === 0 && !unforced;
  const penalises = iteration <= penaltyUntil && api === "openai-completions";
  return {
    ...payload,
    ...(forces ? requiringCall(api, payload) : {}),
    ...(penalises ? { frequency_penalty: PENALTY.size, presence_penalty: PENALTY.size } : {}),
  };
}

/**
 * Turns off the penalties and the required tool call after an error that they may have caused. A router reports that
 * with a 404.
 */
export function requestsAfterError({ failure, toolless, unforced, options }: State): Patch {
  const rejected = failure && (failure.kind === "poisoned" || statusIn(failure.text) === 404);
  return rejected && unsticks(options) ? { penaltyUntil: 0, unforced: unforced || toolless > 0 } : {};
}

const isWatched = ({ driver, store }: Loop): boolean =>
  driver.mode.is === "round" && unsticks(store.state.options);

export function hookUnstick(loop: Loop): void {
  const { pi, driver } = loop;

  pi.on("before_provider_request", ({ payload }) => unstickingPayload(loop, payload as Payload));
  pi.on("message_update", ({ assistantMessageEvent: event }) => {
    if (isWatched(loop) && service(loop, Repetition).isDegenerate(event)) driver.cut("degenerate");
  });
  // A short stream can end before the abort reaches it. Only an aborted reply stays out of later requests.
  pi.on("message_end", ({ message }) => {
    const isDiscarded = message.role === "assistant" && loop.tracker.run.cut === "degenerate";
    return isDiscarded ? { message: { ...message, stopReason: "aborted" as const } } : undefined;
  });
}

export function hookRepeatedCalls(loop: Loop): void {
  const { pi, driver } = loop;
  const steps = service(loop, HangDetector);
  // A test that is run again between edits is no repeat, even if shell commands make the edits.
  service(loop, ChangeRecord).followers.push((writerOf, paths) => {
    if (paths?.some((path) => writerOf(path) === "model") ?? true) steps.repeats.filesChanged();
  });
  pi.on("tool_execution_end", ({ parentToolCallId }) => {
    const { times = 0, inARow = 0 } = steps.ended ?? {};
    if (isWatched(loop) && !parentToolCallId && Math.max(times, inARow) >= REPEATS.call)
      driver.cut("repeating");
  });
}
