import {
  assert,
  bash,
  fail,
  HANG,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  startPi,
  steps,
} from "../../harness/scenario.js";

const choice = ({ body }) =>
  body.tool_choice?.type ?? body.tool_choice ?? body.toolConfig?.functionCallingConfig.mode;

sideBySide("after a round without a tool call", () => {
  for (const [api, required] of Object.entries({
    "openai-completions": "required",
    "openai-responses": "required",
    "anthropic-messages": "any",
    "google-generative-ai": "ANY",
  })) {
    scenario(
      `the next request alone requires one, on ${api}`,
      { api, script: steps(say("I would fix it."), bash("true"), say("Fixed.")) },
      async (box) => {
        const pi = await sharedPi(box);
        await pi.type("/loop Work --unstick");
        await box.request(4);
        assert.deepEqual(
          box.requests.map((request) => choice(request) === required),
          [false, true, false, false],
        );
      },
    );
  }

  for (const [options, shown] of [
    ["--unstick", false],
    ["", true],
  ]) {
    scenario(
      `its reply is ${shown ? "shown again in a plain loop" : "kept from the model, and stays in the session"}`,
      { script: steps(say("I would fix it."), bash("true"), say("Fixed.")) },
      async (box) => {
        const pi = await sharedPi(box);
        await pi.type(`/loop Work ${options}`);
        const { messages } = (await box.round(3)).body;
        assert.equal(JSON.stringify(messages).includes("I would fix it."), shown);
        assert.match(JSON.stringify(messages), /Fixed\./);
        assert.match(JSON.stringify(box.entries(box.sessionFiles()[0])), /"text":"I would fix it\."/);
        const earlier = box.requests[1].body.messages;
        assert.deepEqual(messages.slice(0, earlier.length), earlier);
      },
    );
  }

  scenario(
    "or without a change, a red check comes with the news that nothing was saved",
    { script: steps(bash("true"), say("x = 2"), bash("echo 2 > x"), say("Written.")) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type('/loop Work --check "false"');
      assert.match((await box.round(2)).instruction, /changed no file, and code in a reply is not saved/);
      assert.doesNotMatch((await box.round(3)).instruction, /not saved/);
    },
  );

  for (const [status, text, asked] of [
    [400, "tool_choice is not supported", [undefined, "required", undefined, undefined]],
    [404, "No endpoints found that support this value", [undefined, "required", undefined, undefined]],
    [500, "Internal error", [undefined, "required", "required", undefined]],
  ]) {
    const picky = (request) =>
      choice(request) ? fail(status, text) : request.round < 3 ? say("Talk.") : HANG;
    scenario(
      `a provider that rejects that with ${status} is asked without it`,
      { script: picky },
      async (box) => {
        const pi = await sharedPi(box);
        await pi.type("/loop Work --unstick");
        await box.round(3);
        assert.deepEqual(box.requests.slice(0, 4).map(choice), asked);
      },
    );
  }
});

sideBySide("a worker that Pi does not list", () => {
  for (const crashes of [false, true]) {
    const stuck = rounds({ act: () => bash("false") });
    const script = (request) => (crashes && request.model === "strong" ? HANG : stuck(request));
    scenario(`comes back after the rescue round${crashes ? " and a crash" : ""}`, { script }, async (box) => {
      const pi = await startPi(box, "--model", "scripted/unlisted");
      await pi.type("/loop Work --rescue-model strong");
      assert.equal((await box.round(5)).model, "strong");
      if (crashes) {
        await pi.kill();
        await startPi(box, "--continue");
      }
      assert.equal((await box.round(6)).model, "unlisted");
    });
  }
});
