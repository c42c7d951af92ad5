// One can ask about the night.
import { createHash } from "node:crypto";
import {
  assert,
  bash,
  count,
  fail,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  steps,
} from "../../harness/scenario.js";

const digest = (messages) =>
  createHash("sha1")
    .update(
      JSON.stringify(
        messages.map(({ role, content }) => [
          role,
          typeof content === "string"
            ? [content]
            : content.map((block) => block.text ?? block.signature ?? block.id ?? block.tool_use_id),
        ]),
      ),
    )
    .digest("hex");
const thinkingIn = ({ content }) =>
  Array.isArray(content) ? content.find(({ type }) => type === "thinking") : undefined;

/** As Anthropic's docs have it: thinking is signed together with all that came before. */
function signing(script) {
  return (request) => {
    const { messages } = request.body;
    const stale = messages.some(
      (message, i) => thinkingIn(message) && thinkingIn(message).signature !== digest(messages.slice(0, i)),
    );
    return stale
      ? fail(400, "Invalid signature in thinking block")
      : { ...script(request), thinking: "Hmm.", signature: digest(messages) };
  };
}

/** Replies with thinking in each request. */
const CLAUDES = [0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 7, 4, 5];

sideBySide("after the loop", () => {
  const work = rounds();
  const script = (request) =>
    request.last.includes("?") ? bash("true") : request.afterTool ? say("Done.") : work(request);
  for (const goal of ["Mend the lexer", `Mend the lexer${" well".repeat(200)}`]) {
    scenario(
      `the model sees its goal of ${goal.length} characters once, and no rule`,
      { script },
      async (box) => {
        const pi = await sharedPi(box);
        await pi.type(`/loop ${goal} --max 3`);
        await pi.notice(/--max limit/);
        await pi.type("Did you meet the goal?");
        const { text } = await box.request(7);
        assert.deepEqual([count(text, goal), /Never ask permission/.test(text)], [1, false]);
      },
    );
  }

  const claude = signing(script);
  for (const [who, options, expected] of [
    ["Claude", { models: ["claude-x"], script: claude }, CLAUDES],
    ["Claude behind an alias", { script: (request) => ({ ...claude(request), model: "claude-x" }) }, CLAUDES],
    [
      "no other model",
      { script: (request) => ({ ...script(request), thinking: "Hmm.", signature: "any" }) },
      Array.from({ length: 14 }, (_, i) => i),
    ],
  ])
    scenario(
      `thinking whose history has changed is left out for ${who}`,
      { api: "anthropic-messages", reasoning: true, ...options },
      async (box) => {
        const pi = await sharedPi(box);
        for (const [typed, requests] of [
          ["/loop Work --max 2", 4],
          ["Well?", 6],
          ["And?", 8],
          ["/loop --max 2", 12],
          ["So?", 14],
        ]) {
          await pi.type(typed);
          await box.request(requests);
          await pi.idle();
          while (pi.status) await pi.idle();
        }
        const kept = box.requests.map(({ body }) => body.messages.filter(thinkingIn).length);
        assert.deepEqual(kept, expected);
        assert.doesNotMatch(JSON.stringify(box.entries()), /Invalid signature/);
      },
    );
});

sideBySide("a reply that stops at the output limit", () => {
  scenario(
    "is told so, and not that it made no tool call",
    {
      script: steps({ thinking: "Hmm ".repeat(200), finish: "length", usage: { completion_tokens: 16_384 } }),
    },
    async (box) => {
      await (await sharedPi(box)).type("/loop Work");
      const { instruction } = await box.round(2);
      assert.deepEqual(
        [/output limit.*Think less/.test(instruction), /no tool call/.test(instruction)],
        [true, false],
      );
    },
  );
});
