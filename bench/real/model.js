// SmolLM3 as a script for the loopback server. It seldom calls a tool, so in every way alike its reply is made to
// open a code block, and the code becomes a `write` call. It sees its past calls as such blocks.
import { availableParallelism } from "node:os";
import { textOf } from "../../test/harness/dialects.js";
import { write } from "../../test/harness/model.js";
import { binding, weights } from "./fetch.js";
import { SOLUTION } from "./tasks.js";

export const WINDOW = 16_384;
export const SYSTEM_PROMPT = "You are a helpful AI assistant named SmolLM, trained by Hugging Face.";
const REPLY_TOKENS = 400;
/** The sampling that the model's card recommends. */
const SAMPLING = { temperature: 0.6, topP: 0.95, topK: 0 };
const FENCE = "```";
const SAVED = `Wrote ${SOLUTION}.`;
/** Docstrings and comments would take most of the time. */
const BANNED = /"""|'''|#/;

const HEADER = `<|im_start|>system
## Metadata

Knowledge Cutoff Date: June 2025
Reasoning Mode: /no_think

## Custom Instructions

${SYSTEM_PROMPT}

<|im_end|>\n`;
const REPLY = "<|im_start|>assistant\n<think>\n\n</think>\n";

function turn(message) {
  const text = textOf(message);
  if (message.role === "user") return `<|im_start|>user\n${text}<|im_end|>\n`;
  if (message.role !== "assistant" || text === SAVED) return "";
  const call = message.tool_calls?.[0];
  const code = call && `${FENCE}python\n${JSON.parse(call.function.arguments).content}${FENCE}`;
  return `${REPLY}${code ?? text}<|im_end|>\n`;
}

/** One script for each run that goes on at a time. Each has a prompt cache of its own, and is told when a run begins. */
export async function loadModel(count) {
  const { getLlama, TokenBias } = await binding();
  const llama = await getLlama({ gpu: false, build: "never", maxThreads: availableParallelism() });
  const model = await llama.loadModel({ modelPath: weights() });
  const context = await model.createContext({ sequences: count, contextSize: WINDOW / 2 });
  const banned = [...model.iterateAllTokens()].filter((token) => BANNED.test(model.detokenize([token])));
  const tokenBias = TokenBias.for(model).set(banned, "never");

  /** The binding trims a cache only while no reply is being written, so the others wait for that. */
  let trimming;

  async function attempt(sequence, { body }, isFirst) {
    const prompt = model.tokenize(
      `${HEADER}${body.messages.map(turn).join("")}${REPLY}${FENCE}python\n`,
      true,
    );
    await (trimming = sequence.adaptStateToTokens(prompt.slice(0, -1), false));
    const cached = sequence.nextTokenIndex;
    // Left to itself, the binding would give the same seed to replies that begin in the same second.
    const seed = Math.floor(Math.random() * 2 ** 31);
    const written = [];
    const { frequency_penalty: frequencyPenalty = 0, presence_penalty: presencePenalty = 0 } = body;
    const repeatPenalty = { punishTokens: () => written, penalty: 1, frequencyPenalty, presencePenalty };
    const options = { ...SAMPLING, tokenBias, seed, repeatPenalty };
    for await (const token of sequence.evaluate(prompt.slice(cached), options)) {
      written.push(token);
      await trimming;
      if (written.length >= REPLY_TOKENS || model.detokenize(written.slice(-3)).includes(FENCE)) break;
    }
    const usage = {
      prompt_tokens: prompt.length,
      // What another run has left in the cache saves time, but counts as read.
      prompt_tokens_details: { cached_tokens: isFirst ? model.tokenize(HEADER, true).length : cached },
      completion_tokens: written.length,
    };
    return { ...write(SOLUTION, model.detokenize(written).split(FENCE)[0]), usage };
  }

  const saved = { text: SAVED, usage: { prompt_tokens: 0, completion_tokens: 0 } };
  return Array.from({ length: count }, () => {
    const sequence = context.getSequence();
    let attempts = 0;
    const script = (request) => (request.afterTool ? saved : attempt(sequence, request, attempts++ === 0));
    return { script, begin: () => (attempts = 0) };
  });
}
