// Keeps --max-cost true where Pi's own count is not: a model without a price, a server that reports no usage, a summary
// that fails, and a subagent.
import * as Ai from "@earendil-works/pi-ai";
import * as Pi from "@earendil-works/pi-coding-agent";
import {
  isVirtual,
  Loop,
  MARGIN_TOKENS,
  type Message,
  type Model,
  modelName,
  NO_USAGE,
} from "../../index.ts";
import { ESTIMATE } from "../rounds/ledger.ts";
import { announce } from "../runtime/notices.ts";
import { CHARS_A_TOKEN, failedForGood } from "../runtime/window.ts";

const SUBAGENT = "pi-loop-subagent";
/** How deep in a tool's details a `usage` is looked for. */
const USAGE_DEPTH = 3;

export const isPriced = ({ cost }: Model): boolean => Boolean(cost.input || cost.output);

/**
 * If the server has reported no usage for a request, adds an estimate to the session and returns its cost. A model with
 * no price may have its cost reported, so the user is warned only once a reply has come without one.
 */
export function estimateIfUnreported(
  loop: Loop,
  model: Model | undefined,
  reported: Ai.Usage | undefined,
  tokens: () => { input: number; output: number },
): number {
  if (!model) return 0;
  const { display, store } = loop;
  const name = modelName(model);
  if (
    !isPriced(model) &&
    !reported?.cost.total &&
    store.state.options["max-cost"] &&
    display.isNews(`price of ${name}`, true)
  )
    announce(loop, `${name} has no price, so --max-cost cannot count it.`, "warning");
  if (!isPriced(model) || (reported && Pi.calculateContextTokens(reported) > 0)) return 0;
  display.warnOnce(
    `usage of ${name}`,
    `${name} reports no usage, so its cost is an estimate from the length of the text.`,
  );
  return addEstimate(loop, model, tokens());
}

function addEstimate(
  { pi }: Loop,
  model: Model,
  { input, output }: { input: number; output: number },
): number {
  const usage = { ...NO_USAGE, input, output, totalTokens: input + output, cost: { ...NO_USAGE, total: 0 } };
  const { total } = Ai.calculateCost(model, usage);
  pi.appendUsage({ kind: ESTIMATE, provider: model.provider, model: model.id, usage });
  return total;
}

export function tokensIn(messages: Message[]): number {
  return messages.reduce((sum, message) => sum + Pi.estimateTokens(message), 0);
}

function hookReplies(loop: Loop): void {
  const { pi, ctx, driver } = loop;
  let sent: Message[] = [];
  pi.on("context_with_system", ({ messages }) => {
    sent = messages;
  });
  pi.on("message_end", ({ message }) => {
    if (message.role !== "assistant") return;
    const request = sent;
    sent = [];
    if (!driver.on || message.stopReason === "error" || message.stopReason === "aborted") return;
    const model = isVirtual(ctx.model) ? ctx.modelRegistry.find(message.provider, message.model) : ctx.model;
    estimateIfUnreported(loop, model, message.usage, () => ({
      input: tokensIn(request),
      output: tokensIn([message]),
    }));
  });
}

function hookSummaries(loop: Loop): void {
  const { pi, ctx, driver } = loop;
  let input = 0;
  pi.on(
    "session_before_compact",
    ({ preparation: { messagesToSummarize, turnPrefixMessages, previousSummary = "" } }) => {
      const text = Pi.serializeConversation(Pi.convertToLlm([...messagesToSummarize, ...turnPrefixMessages]));
      input = Math.ceil((text.length + previousSummary.length) / CHARS_A_TOKEN);
    },
  );
  pi.on("session_compact", ({ compactionEntry: { usage, summary }, fromExtension }) => {
    if (!driver.on || fromExtension || isVirtual(ctx.model)) return;
    estimateIfUnreported(loop, ctx.model, usage, () => ({
      input,
      output: Math.ceil(summary.length / CHARS_A_TOKEN),
    }));
  });
  pi.on("session_compact_failed", (event) => {
    const { model } = ctx;
    if (!driver.on || !model || !failedForGood(event)) return;
    const longest = Math.min(model.maxTokens, Math.max(1, model.contextWindow - input - MARGIN_TOKENS));
    addEstimate(loop, model, { input, output: event.errorMessage?.includes("token cap") ? longest : 0 });
  });
}

/** The dollars in a tool's details: the sum over its `usage` objects, of which the outermost include the others. */
function costIn(details: unknown, depth = USAGE_DEPTH): number {
  if (typeof details !== "object" || !details || depth < 0) return 0;
  const { cost } = (details as { usage?: { cost?: number | { total?: number } } }).usage ?? {};
  const own = typeof cost === "object" ? cost?.total : cost;
  if (typeof own === "number") return Number.isFinite(own) ? own : 0;
  return Object.values(details).reduce((sum: number, part) => sum + costIn(part, depth - 1), 0);
}

/** Counts what a subagent spends as it goes, so that the limit stops it, and so that an abort loses none of it. */
function hookSubagents({ pi, ctx, driver }: Loop): void {
  const counted = new Map<string, number>();
  const count = (toolCallId: string, soFar: number): void => {
    const total = soFar - (counted.get(toolCallId) ?? 0);
    if (!driver.on || total === 0 || !ctx.model) return;
    counted.set(toolCallId, soFar);
    const usage = { ...NO_USAGE, totalTokens: 0, cost: { ...NO_USAGE, total } };
    pi.appendUsage({ kind: SUBAGENT, provider: ctx.model.provider, model: ctx.model.id, usage });
  };
  const highest = (id: string, details: unknown): number => Math.max(counted.get(id) ?? 0, costIn(details));
  pi.on("tool_execution_update", ({ toolCallId, partialResult }) => {
    count(toolCallId, highest(toolCallId, partialResult?.details));
    // The subagent is about to make another request.
    if (counted.has(toolCallId)) driver.advance(true);
  });
  pi.on("tool_execution_end", ({ toolCallId, result }) => {
    // Pi counts a result's own `usage`, so what was counted for that call here is taken off again.
    count(toolCallId, result?.usage ? 0 : highest(toolCallId, result?.details));
    counted.delete(toolCallId);
  });
}

export function hookCost(loop: Loop): void {
  for (const hook of [hookReplies, hookSummaries, hookSubagents]) hook(loop);
}
