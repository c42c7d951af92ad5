// Keeps --max-cost true where Pi's own count is not: a model without a price, and a server that reports no usage.
import * as Ai from "@earendil-works/pi-ai";
import * as Pi from "@earendil-works/pi-coding-agent";
import {
  isVirtual,
  joinTruthy,
  Loop,
  type MaybeText,
  type Message,
  type Model,
  modelName,
  NO_USAGE,
  type Options,
} from "../../index.ts";
import { modelsIn } from "../options/models.ts";
import { ESTIMATE } from "../rounds/ledger.ts";

const CHARS_A_TOKEN = 4;

const isPriced = ({ cost }: Model): boolean => Boolean(cost.input || cost.output);

/**
 * Warns of a model whose cost cannot be counted. A virtual model has no price of its own, but those that it routes to
 * have.
 */
function priceWarning(options: Options, model?: Model): MaybeText {
  const uncounted = options["max-cost"] && model && !isVirtual(model) && !isPriced(model);
  return uncounted && `${modelName(model)} has no price, so --max-cost cannot count it.`;
}

export function warnOfPrices({ ctx, display }: Loop, options: Options): void {
  const others = modelsIn(ctx, options).flatMap(({ name, model }) => (name === "model" ? [] : [model]));
  const warning = joinTruthy("\n", ...[ctx.model, ...others].map((model) => priceWarning(options, model)));
  if (warning) display.warn(warning);
}

/** If the server has reported no usage for a request, adds an estimate to the session and returns its cost. */
export function estimateIfUnreported(
  { pi, display }: Loop,
  model: Model | undefined,
  reported: Ai.Usage | undefined,
  tokens: () => { input: number; output: number },
): number {
  if (!model || !isPriced(model) || (reported && Pi.calculateContextTokens(reported) > 0)) return 0;
  const { input, output } = tokens();
  const usage = { ...NO_USAGE, input, output, totalTokens: input + output, cost: { ...NO_USAGE, total: 0 } };
  const { total } = Ai.calculateCost(model, usage);
  pi.appendUsage({ kind: ESTIMATE, provider: model.provider, model: model.id, usage });
  const name = modelName(model);
  display.warnOnce(
    `usage of ${name}`,
    `${name} reports no usage, so its cost is an estimate from the length of the text.`,
  );
  return total;
}

export function tokensIn(messages: Message[]): number {
  return messages.reduce((sum, message) => sum + Pi.estimateTokens(message), 0);
}

export function hookCost(loop: Loop): void {
  const { pi, ctx, store, display, driver } = loop;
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
  pi.on("session_compact", ({ compactionEntry: { usage, tokensBefore, summary }, fromExtension }) => {
    if (!driver.on || fromExtension) return;
    const output = Math.ceil(summary.length / CHARS_A_TOKEN);
    estimateIfUnreported(loop, ctx.model, usage, () => ({ input: tokensBefore, output }));
  });
  pi.on("model_select", ({ model }) => {
    const warning = driver.on && !store.state.loan && priceWarning(store.state.options, model);
    if (warning) display.warn(warning);
  });
}
