// The wire formats of the four APIs that the scripted server speaks.
//
// `read` gives a request's messages in the form of chat completions. `write` gives the parts of a
// streamed reply. `finish` is stop, tool_calls, length or content_filter.
let calls = 0;

export function textOf({ content }) {
  return Array.isArray(content) ? content.map((part) => part.text ?? "").join("") : (content ?? "");
}

const completions = {
  path: "/v1",
  read: (body) => ({ messages: body.messages, maxTokens: body.max_completion_tokens ?? body.max_tokens }),
  write(send) {
    const delta = (fields, finish_reason = null, usage) =>
      send({ choices: [{ index: 0, delta: fields, finish_reason }], usage });
    return {
      thinking: (chunk) => delta({ reasoning_content: chunk }),
      text: (chunk) => delta({ content: chunk }),
      call(index, name, json) {
        const call = { name, arguments: json };
        delta({ tool_calls: [{ index, id: `call_${++calls}`, type: "function", function: call }] });
      },
      moreArguments: (index, json) => delta({ tool_calls: [{ index, function: { arguments: json } }] }),
      error: (message) => send({ error: { message } }),
      end: (finish, usage) => delta({}, finish, usage),
    };
  },
};

const responses = {
  path: "/v1",
  read: ({ input, max_output_tokens }) => ({
    messages: input.map((item) =>
      item.type === "function_call_output"
        ? { role: "tool", content: item.output }
        : { role: item.role ?? "assistant", content: item.content },
    ),
    maxTokens: max_output_tokens,
  }),
  write(send) {
    let count = 0;
    const output = (item) => {
      for (const step of ["added", "done"])
        send({ type: `response.output_item.${step}`, output_index: count, item });
      count++;
    };
    return {
      text: (text) =>
        output({ type: "message", id: `msg_${++calls}`, content: [{ type: "output_text", text }] }),
      call: (_index, name, json) =>
        output({
          type: "function_call",
          id: `fc_${++calls}`,
          call_id: `call_${calls}`,
          name,
          arguments: json,
        }),
      error: (message) => send({ type: "error", code: "error", message }),
      end(finish, { prompt_tokens, completion_tokens }) {
        const reason = { length: "max_output_tokens", content_filter: "content_filter" }[finish];
        const status = reason ? "incomplete" : "completed";
        const usage = { input_tokens: prompt_tokens, output_tokens: completion_tokens };
        send({ type: `response.${status}`, response: { status, incomplete_details: { reason }, usage } });
      },
    };
  },
};

const anthropic = {
  path: "",
  read: ({ system, messages, max_tokens }) => ({
    messages: [
      { role: "system", content: system },
      ...messages.map(({ role, content }) =>
        content.at(-1)?.type === "tool_result"
          ? { role: "tool", content: content.at(-1).content }
          : { role, content },
      ),
    ],
    maxTokens: max_tokens,
  }),
  write(send, model) {
    let index = 0;
    const event = (type, fields) => send({ type, ...fields }, type);
    const block = (content_block, ...deltas) => {
      event("content_block_start", { index, content_block });
      for (const delta of deltas) event("content_block_delta", { index, delta });
      event("content_block_stop", { index: index++ });
    };
    event("message_start", { message: { id: `msg_${++calls}`, model, usage: {} } });
    return {
      thinking: (thinking, signature) =>
        block(
          { type: "thinking", thinking: "" },
          { type: "thinking_delta", thinking },
          { type: "signature_delta", signature },
        ),
      text: (text) => block({ type: "text", text: "" }, { type: "text_delta", text }),
      call: (_index, name, partial_json) =>
        block({ type: "tool_use", id: `call_${++calls}`, name }, { type: "input_json_delta", partial_json }),
      error: (message) => event("error", { error: { message } }),
      end(finish, { prompt_tokens, completion_tokens }) {
        const reasons = { tool_calls: "tool_use", length: "max_tokens", content_filter: "refusal" };
        const usage = { input_tokens: prompt_tokens, output_tokens: completion_tokens };
        event("message_delta", { delta: { stop_reason: reasons[finish] ?? "end_turn" }, usage });
        event("message_stop");
      },
    };
  },
};

const google = {
  path: "/v1beta",
  read: ({ systemInstruction, contents, generationConfig }) => ({
    messages: [
      { role: "system", content: systemInstruction?.parts },
      ...contents.map(({ role, parts }) =>
        parts[0].functionResponse
          ? { role: "tool", content: JSON.stringify(parts) }
          : { role: role === "model" ? "assistant" : role, content: parts },
      ),
    ],
    maxTokens: generationConfig?.maxOutputTokens,
  }),
  write(send) {
    const part = (fields) => send({ candidates: [{ content: { role: "model", parts: [fields] } }] });
    return {
      text: (text) => part({ text }),
      call: (_index, name, json) => part({ functionCall: { name, args: JSON.parse(json) } }),
      end(finish, { prompt_tokens, completion_tokens }) {
        const finishReason = { length: "MAX_TOKENS", content_filter: "SAFETY" }[finish] ?? "STOP";
        const usageMetadata = { promptTokenCount: prompt_tokens, candidatesTokenCount: completion_tokens };
        send({ candidates: [{ finishReason }], usageMetadata });
      },
    };
  },
};

export const DIALECTS = {
  "openai-completions": completions,
  "openai-responses": responses,
  "anthropic-messages": anthropic,
  "google-generative-ai": google,
};
