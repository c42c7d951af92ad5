// --review: asks another model about the work.
import * as Ai from "@earendil-works/pi-ai";
import {
  clip,
  isVirtual,
  joinTruthy,
  Loop,
  LoopPart,
  MARGIN_TOKENS,
  type Model,
  modelName,
  type Moment,
  oneLine,
  type Options,
  REAL_REPLY_TOKENS,
  type State,
} from "../../index.ts";
import { estimateIfUnreported, tokensIn } from "../limits/cost.ts";
import { bringsSomething, stepTimeout } from "../limits/hangs.ts";
import { answeredRounds } from "../limits/limits.ts";
import { findModelAndLevel } from "../options/models.ts";
import type { Patch } from "../rounds/state.ts";
import { reportOf } from "../rounds/work.ts";
import { LONGEST_TIMER } from "../runtime/headless.ts";
import { service } from "../util/service.ts";
import { LONGEST_REPORT, tail, writeDuration } from "../util/text.ts";
import { claimHolds } from "./claims.ts";
import { evidenceFor } from "./evidence.ts";
import { checkReport, LEAST_QUOTED } from "./instruction.ts";
import { readVerdict } from "./verdicts.ts";

const KEPT_VERDICTS = 3;
/** Characters of all the evidence. */
const LONGEST_EVIDENCE = 60_000;

const REVIEWER_ROLE = `You review another model's work towards a goal. Trust the evidence, not the worker's word.
Answer with one line: only the word PASS if the goal is met, or else FAIL: followed by the most likely cause and what to do next.`;

/** Whether to ask the reviewer. It is not asked for the cause of a failed check if there will be no next round. */
export function needsReview(state: State, { ending }: Moment): boolean {
  const { options, found } = state;
  if (!options.review || found.verdict !== undefined || (ending && ending !== "paused")) return false;
  if (found.passed === false) return answeredRounds(state) + 1 < (options.max ?? Infinity);
  return claimHolds(state) && !found.doubted;
}

function afterReview(state: State, verdict: string, reviewCost: number): Patch {
  const verdicts = [...state.verdicts, verdict].slice(-KEPT_VERDICTS);
  return { found: { verdict, reviewCost }, verdicts, reviewedRound: state.iteration };
}

/** Each piece of evidence gets an equal share of `room`, in characters. */
function reviewRequest(state: State, report: string, evidence: string[], room: number): string {
  const { goal, options, verdicts, check, output } = state;
  const parts = [
    `## Goal\n${goal}`,
    options.check && check && `## Latest check\n${checkReport(options.check, { ...check, output })}`,
    `## The worker's final report\n${tail(report, LONGEST_REPORT) || "(none)"}`,
    verdicts.length > 0 && `## Your recent verdicts, newest last\n${verdicts.join("\n")}`,
  ];
  const share = Math.max(LEAST_QUOTED, (room - joinTruthy("", ...parts).length) / evidence.length);
  const shown = evidence.map((text) => (text.length > share ? `${clip(text, share)}\n(cut here)` : text));
  return joinTruthy("\n\n", parts[0], ...shown, ...parts.slice(1));
}

/** Makes the requests to the reviewer. */
export class Reviewer extends LoopPart {
  /** The headers of the worker's latest request. Pi lets other extensions add theirs only to the worker's. */
  headers: Ai.ProviderHeaders = {};

  async review(state: State, signal: AbortSignal): Promise<Patch> {
    const [verdict, cost] = await evidenceFor(this.loop, state)
      .then((sections) => this.ask(state, sections, signal))
      .catch((error: unknown) => [`no verdict: ${oneLine(Ai.formatThrownValue(error))}`, 0] as const);
    signal.throwIfAborted();
    if (verdict.startsWith("no verdict")) this.loop.display.warn(`The reviewer gave ${verdict}`);
    return afterReview(state, verdict, cost);
  }

  private request(state: State, evidence: string[], model: Model): Ai.Context {
    const { store } = this.loop;
    // A token is rarely shorter than two characters.
    const room = Math.min(
      LONGEST_EVIDENCE,
      2 * ((model.contextWindow || Infinity) - MARGIN_TOKENS - REAL_REPLY_TOKENS),
    );
    const content = reviewRequest(state, reportOf(store.rounds(1)[0]), evidence, room);
    return { systemPrompt: REVIEWER_ROLE, messages: [{ role: "user", content, timestamp: Date.now() }] };
  }

  private async ask(
    state: State,
    evidence: string[],
    signal: AbortSignal,
  ): Promise<[verdict: string, cost: number]> {
    const { pi, ctx, store } = this.loop;
    const { model, level = pi.getThinkingLevel() } = findModelAndLevel(ctx, state.options.review ?? "");
    const request = this.request(state, evidence, model);
    // Headers may hold keys, so they never go to another provider, where a virtual model may route.
    const shared = store.lastReply()?.provider === model.provider && !isVirtual(model) ? this.headers : {};
    const silence = new AbortController();
    const allowed = Math.min(stepTimeout(state.options), LONGEST_TIMER);
    const timer = setTimeout(() => silence.abort(), allowed * 1000).unref();
    const stream = ctx.modelRegistry.streamSimple(model, request, {
      signal: AbortSignal.any([signal, silence.signal]),
      maxRetries: 0,
      reasoning: level === "off" || !model.reasoning ? undefined : level,
      sessionId: ctx.sessionManager.getSessionId(),
      transformHeaders: (headers) => ({ ...shared, ...headers }),
    });
    for await (const event of stream) if (bringsSomething(event)) timer.refresh();
    clearTimeout(timer);
    const answer = await stream.result();
    const { usage, stopReason, content, errorMessage = "the answer was cut off" } = answer;
    // An aborted job may mean that Pi has shut down, and then it must not be called.
    signal.throwIfAborted();
    pi.appendUsage({ kind: "pi-loop-review", provider: model.provider, model: model.id, usage });
    const tokens = () => ({ input: tokensIn(request.messages), output: tokensIn([answer]) });
    const estimate = stopReason === "stop" ? estimateIfUnreported(this.loop, model, usage, tokens) : 0;
    const cause = silence.signal.aborted
      ? `silent for ${writeDuration(allowed)} (--step-timeout)`
      : oneLine(errorMessage);
    return [
      stopReason === "stop" ? readVerdict(Ai.contentText(content)) : `no verdict: ${cause}`,
      usage.cost.total + estimate,
    ];
  }
}

export function warnOfOwnReviewer({ ctx, display }: Loop, options: Options): void {
  const worker = options.model ? findModelAndLevel(ctx, options.model).model : ctx.model;
  const reviewer = options.review && findModelAndLevel(ctx, options.review).model;
  if (worker && reviewer && modelName(reviewer) === modelName(worker)) {
    display.warn("The reviewer is the worker's own model, so it is not independent.");
  }
}

export function hookReviewer(loop: Loop): void {
  loop.pi.on("before_provider_headers", ({ headers }) => void (service(loop, Reviewer).headers = headers));
}
