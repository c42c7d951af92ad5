// A scripted model server on loopback.
//
// A script maps each request to a reply, or to a promise of one:
//   { text, thinking, tools: [{ name, args }], finish }   an answer; text may be an iterable of chunks
//   { status, error, headers }                            an HTTP error; with no status, one in the stream
//   { drop: true }                                        a closed connection
//   { text, stream: "hang" | "cut" }                      a stream that stalls, or ends too early
//   { text, stream: "keep-alive" }                        one that stalls behind a gateway's comments
//
// Like a strict chat template, it rejects a user turn that follows another or a tool's result.
import { once } from "node:events";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { DIALECTS, textOf } from "./dialects.js";

export const HANG = { text: "Thinking", stream: "hang" };
export const DEAD = { text: "Three first words", stream: "keep-alive" };
export const say = (text) => ({ text });
export const SUMMARY = say("Summary of the work so far.");
export const tool = (name, args) => ({ tools: [{ name, args }] });
export const bash = (command, more) => tool("bash", { command, ...more });
export const write = (path, content) => tool("write", { path, content });
export const fail = (status, error, headers) => ({ status, error, headers });
export const REFUSAL = { text: "I cannot", finish: "content_filter" };
export const STUB_TOKENS = 16;

export function* forever(text) {
  for (;;) yield text;
}

/** Gives these replies in order and then stalls. Requests for a summary get one. */
export function steps(...replies) {
  return (request) => {
    if (request.isSummary) return SUMMARY;
    const reply = replies.shift() ?? HANG;
    return typeof reply === "function" ? reply(request) : reply;
  };
}

/** Sends the requests for the model "judge" to one script, and all others to another. */
export const pair = (worker, reviewer) => (request) =>
  (request.model === "judge" ? reviewer : worker)(request);

/** Rounds that each run the next of these shell commands. It stalls after the last. */
export function doing(...commands) {
  return rounds({ last: commands.length, act: (n) => bash(commands[n - 1]) });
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

function breaksTurns({ messages }) {
  const roles = messages.map(({ role }) => role).filter((role) => role !== "system" && role !== "developer");
  return /(?:user|tool) user/.test(roles.join(" ")) && `Roles must alternate: ${roles.join(" ")}`;
}

function describe(body, size, dialect) {
  const { messages, maxTokens } = dialect.read(body);
  const prompts = messages.filter(({ role }) => role === "user").map(textOf);
  const instructions = prompts.filter((text) => text.startsWith("Loop round "));
  return {
    at: Date.now(),
    body,
    size,
    messages,
    maxTokens,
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

/** What a real server gives when Pi leaves it room for a token or two. */
const stub = (tokens) => ({ text: "I", finish: "length", usage: { completion_tokens: tokens } });

async function answer(request, reply, response, dialect) {
  response.writeHead(200, { "content-type": "text/event-stream" });
  const out = dialect.write(
    (data, event) => response.write(`${event ? `event: ${event}\n` : ""}data: ${JSON.stringify(data)}\n\n`),
    reply.model ?? request.model,
  );
  const stream = async (source, send) => {
    for (const chunk of typeof source === "string" ? [source] : (source ?? [])) {
      if (response.destroyed) return;
      send(chunk);
      request.chunksSent++;
      if (typeof source !== "string") await sleep(reply.pace ?? 5);
    }
  };
  await stream(reply.thinking, (chunk) => out.thinking(chunk, reply.signature));
  await stream(reply.text, out.text);
  if (reply.stream === "hang") return;
  if (reply.stream === "keep-alive") {
    for (; !response.destroyed; await sleep(200)) response.write(": keep-alive\n\n");
    return;
  }
  if (reply.error) out.error(reply.error);
  if (reply.error || reply.stream === "cut") return void response.end();
  for (const [index, { name, args, chunks }] of (reply.tools ?? []).entries()) {
    out.call(index, name, chunks ? "" : JSON.stringify(args));
    await stream(chunks, (chunk) => out.moreArguments(index, chunk));
  }
  // Usage follows the request's size, so that Pi compacts as it would with a real model.
  const usage = { prompt_tokens: Math.ceil(request.size / 4), completion_tokens: 10, ...reply.usage };
  out.end(reply.finish ?? (reply.tools ? "tool_calls" : "stop"), usage);
  response.end();
}

export async function startModel(script, { keep = true, strict = true, api = "openai-completions" } = {}) {
  const model = { script, api, requests: [], rejected: [] };
  const dialect = DIALECTS[api];
  async function serve(incoming, response) {
    const chunks = await incoming.toArray().catch(() => undefined);
    if (!chunks) return;
    const arrived = performance.now();
    const raw = Buffer.concat(chunks);
    const request = Object.assign(describe(JSON.parse(raw), raw.length, dialect), {
      arrived,
      headers: incoming.headers,
    });
    response.on("close", () => (request.closedAt = Date.now()));
    if (keep) model.requests.push(request);
    const broken = strict && breaksTurns(request);
    if (broken) model.rejected.push(broken);
    const tooSmall = request.maxTokens <= STUB_TOKENS && stub(request.maxTokens);
    const reply = broken ? fail(400, broken) : tooSmall || (await model.script(request));
    if (reply.drop) return void response.destroy();
    if (!reply.status) return answer(request, reply, response, dialect);
    response.writeHead(reply.status, { "content-type": "application/json", ...reply.headers });
    const code = api.startsWith("google") ? reply.status : undefined;
    response.end(JSON.stringify({ error: { code, message: reply.error } }));
  }
  const server = createServer((incoming, response) => void serve(incoming, response));
  server.keepAliveTimeout = 0;
  await once(server.listen(0, "127.0.0.1"), "listening");
  model.url = `http://127.0.0.1:${server.address().port}${dialect.path}`;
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
