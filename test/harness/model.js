// A scripted OpenAI-compatible server on loopback.
//
// A script maps each request to a reply, or to a promise of one:
//   { text, thinking, tools: [{ name, args }], finish }   an answer; text may be an iterable of chunks
//   { status, error, headers }                            an HTTP error
//   { drop: true }                                        a closed connection
//   { text, stream: "hang" | "cut" }                      a stream that stalls, or ends too early
import { once } from "node:events";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";

export const HANG = { text: "Thinking", stream: "hang" };
export const say = (text) => ({ text });
export const SUMMARY = say("Summary of the work so far.");
export const tool = (name, args) => ({ tools: [{ name, args }] });
export const bash = (command, more) => tool("bash", { command, ...more });
export const write = (path, content) => tool("write", { path, content });
export const fail = (status, error, headers) => ({ status, error, headers });

export function textOf({ content }) {
  return Array.isArray(content) ? content.map((part) => part.text ?? "").join("") : (content ?? "");
}

/** Gives these replies in order and then stalls. Requests for a summary get one. */
export function steps(...replies) {
  return (request) => {
    if (request.isSummary) return SUMMARY;
    const reply = replies.shift() ?? HANG;
    return typeof reply === "function" ? reply(request) : reply;
  };
}

/** Rounds of one tool call and one report each. It stalls after round `last`. */
export function rounds({
  last = Infinity,
  act = (n) => bash(`echo ${n}`),
  report = (n) => `Did ${n}.`,
} = {}) {
  return (request) => {
    if (request.isSummary) return SUMMARY;
    if (request.round > last) return HANG;
    return request.afterTool ? say(report(request.round)) : act(request.round, request);
  };
}

function describe(body, size) {
  const { messages } = body;
  const prompts = messages.filter(({ role }) => role === "user").map(textOf);
  const instructions = prompts.filter((text) => text.startsWith("Loop round "));
  return {
    at: Date.now(),
    body,
    size,
    messages,
    instructions,
    model: body.model,
    instruction: instructions.at(-1),
    round: Number(/\d+/.exec(instructions.at(-1))?.[0]),
    last: textOf(messages.at(-1)),
    afterTool: messages.at(-1).role === "tool",
    isSummary: /summarization assistant/.test(textOf(messages[0])),
    chunksSent: 0,
    get text() {
      return messages.map(textOf).join("\n");
    },
  };
}

let calls = 0;

async function answer(request, reply, response) {
  const send = (delta, finish_reason = null, usage) =>
    response.write(`data: ${JSON.stringify({ choices: [{ index: 0, delta, finish_reason }], usage })}\n\n`);
  response.writeHead(200, { "content-type": "text/event-stream" });
  for (const [field, source] of [
    ["reasoning_content", reply.thinking],
    ["content", reply.text],
  ]) {
    for (const chunk of typeof source === "string" ? [source] : (source ?? [])) {
      if (response.destroyed) return;
      send({ [field]: chunk });
      request.chunksSent++;
      if (typeof source !== "string") await sleep(reply.pace ?? 5);
    }
  }
  if (reply.stream === "hang") return;
  if (reply.stream === "cut") return void response.end();
  for (const [index, { name, args }] of (reply.tools ?? []).entries()) {
    const call = { name, arguments: JSON.stringify(args) };
    send({ tool_calls: [{ index, id: `call_${++calls}`, type: "function", function: call }] });
  }
  // Usage follows the request's size, so that Pi compacts as it would with a real model.
  const usage = { prompt_tokens: Math.ceil(request.size / 4), completion_tokens: 10, ...reply.usage };
  send({}, reply.finish ?? (reply.tools ? "tool_calls" : "stop"), usage);
  response.end("data: [DONE]\n\n");
}

export async function startModel(script, { keep = true } = {}) {
  const model = { script, requests: [] };
  const server = createServer(async (incoming, response) => {
    const chunks = await incoming.toArray().catch(() => undefined);
    if (!chunks) return;
    const arrived = performance.now();
    const raw = Buffer.concat(chunks);
    const request = Object.assign(describe(JSON.parse(raw), raw.length), { arrived });
    response.on("close", () => (request.closedAt = Date.now()));
    if (keep) model.requests.push(request);
    const reply = await model.script(request);
    if (reply.drop) return void response.destroy();
    if (!reply.status) return answer(request, reply, response);
    response.writeHead(reply.status, { "content-type": "application/json", ...reply.headers });
    response.end(JSON.stringify({ error: { message: reply.error } }));
  });
  server.keepAliveTimeout = 0;
  await once(server.listen(0, "127.0.0.1"), "listening");
  model.url = `http://127.0.0.1:${server.address().port}/v1`;
  model.close = () => {
    server.close();
    server.closeAllConnections();
  };
  return model;
}

/** Whether a request begins with an earlier one, unchanged. */
export function extendsRequest(request, earlier) {
  const start = JSON.stringify([request.body.tools, request.messages.slice(0, earlier.messages.length)]);
  return start === JSON.stringify([earlier.body.tools, earlier.messages]);
}
