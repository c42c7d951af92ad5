import {
  assert,
  assertWaited,
  bash,
  fail,
  forever,
  HANG,
  rounds,
  say,
  scenario,
  sideBySide,
  sharedPi,
  startPi,
  steps,
  until,
  write,
} from "../../harness/scenario.js";

const same = rounds({ act: () => bash("cat missing"), report: () => "It failed." });
const byModel = (strong) => (request) => (request.model === "strong" ? strong : same)(request);
const rescues = (box) => box.requests.filter(({ model }) => model === "strong");

sideBySide("getting unstuck", () => {
  scenario(
    "the ladder: two strategies, one rescue round, a strategy, a handover",
    { script: same },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --rescue-model strong");
      await box.round(7, 60);
      const round = (n) => box.requests[2 * n - 2];
      assert.deepEqual([1, 2, 3, 4, 5, 6, 7].map((n) => round(n).model[0]).join(""), "wwwwsww");
      assert.doesNotMatch(round(2).instruction, /stuck/);
      assert.match(round(3).instruction, /different approach/);
      assert.match(round(4).instruction, /another subtask/);
      assert.match(round(5).instruction, /three concrete next steps/);
      assert.match(round(6).instruction, /Write down the state/);
      assert.equal(round(7).messages.length, 4);
      assertWaited(round(2), round(3), 2);
      assertWaited(round(3), round(4), 4);
      assert.deepEqual(
        [2, 3, 5].map((n) => round(n).body.frequency_penalty),
        [undefined, 0.5, undefined],
      );
      assert.equal(round(3).body.presence_penalty, 0.5);
      assert.match(await pi.command("/loop status"), /strategy ×\d, rescue ×1, handover ×1/);
    },
  );

  scenario(
    "after kill -9 in the rescue round, the worker is back",
    { script: byModel(steps(bash("true"))) },
    async (box) => {
      let pi = await startPi(box);
      await pi.type("/loop Work --rescue-model strong");
      await until(() => rescues(box).length === 2);
      await pi.kill();
      const sent = box.requests.length;
      pi = await startPi(box, "--continue");
      assert.equal(await pi.modelId(), "worker");
      assert.equal((await box.request(sent + 1)).model, "worker");
    },
  );

  scenario(
    "after a stop in the rescue round, the worker is back, also in a later Pi",
    { script: byModel(() => HANG) },
    async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Work --rescue-model strong");
      await until(() => rescues(box).length === 1);
      await pi.type("/loop-off-now");
      await until(async () => (await pi.modelId()) === "worker");
      await pi.kill();
      assert.equal(await (await startPi(box, "--continue")).modelId(), "worker");
    },
  );

  scenario(
    "after an error in the rescue round, the retry is the worker's",
    { script: byModel(() => fail(500, "Down")) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --rescue-model strong");
      const retry = await box.request(10);
      assert.deepEqual([retry.model, retry.round, rescues(box).length], ["worker", 5, 1]);
      assert.doesNotMatch(retry.instruction, /stand in/);
    },
  );

  scenario(
    "one call repeated without end is cut short; the same test between edits is not",
    {
      script: steps(
        ...Array.from({ length: 12 }, (_, i) => [write("a", `${i}`), bash("false")]).flat(),
        ...Array(300).fill(bash("cat missing")),
      ),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --unstick");
      const next = await box.round(2);
      assert.equal(box.requests.indexOf(next), 24 + 10);
      assert.match(next.instruction, /same call with the same result[^]*different approach/);
    },
  );

  const table = `| a | b |\n${"| 0 | 0 |\n".repeat(40)}${"=".repeat(80)}\n\`\`\`\n${"same line again.\n".repeat(20)}\`\`\`\n`;
  const edits = (n) => ({ tools: [...write("a.js", `${n}`).tools, ...bash("false").tools] });
  scenario(
    "different edits with the same test and the same summary are not stuck, nor are tables and code",
    { script: rounds({ last: 7, act: edits, report: () => table.match(/[^]{1,40}/g) }) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --unstick");
      assert.doesNotMatch((await box.round(8)).text, /stuck|discarded/);
      assert.ok(box.requests.every(({ body }) => !("frequency_penalty" in body)));
    },
  );

  scenario(
    "an endless sentence is aborted live and left out: in text, in thinking, in Chinese, in one chunk",
    {
      script: steps(
        { text: forever("I will now fix it. "), pace: 50 },
        { thinking: forever("Wait, let me reconsider. "), pace: 50 },
        { text: forever("我需要再检查一下这个文件。"), pace: 50 },
        bash("true"),
        say("Fine."),
        say("Again and again. ".repeat(50)),
      ),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --unstick");
      const last = await box.round(6);
      for (const request of box.requests.slice(0, 3))
        assert.ok(request.chunksSent < 60, `${request.chunksSent}`);
      assert.match((await box.round(4)).instruction, /Open this round with a tool call/);
      assert.doesNotMatch(JSON.stringify(last.messages), /fix it|reconsider|检查|Again and/);
    },
  );

  const endlessFile = {
    name: "write",
    chunks: (function* () {
      yield '{"path":"a","content":"';
      yield* forever("G".repeat(1000));
    })(),
  };
  scenario(
    "a short unit without end is cut in text, thinking and arguments; a padded file is not",
    {
      script: steps(
        ...[
          { text: forever("!".repeat(100)) },
          { thinking: forever("abc".repeat(33)) },
          { text: forever("\n".repeat(100)) },
          { text: forever("😀".repeat(50)) },
          { tools: [endlessFile] },
        ].flatMap((reply, i) => [
          { ...reply, pace: 40 },
          write(`padded-${i}`, " ".repeat(5000)),
          say(`Wrote ${"abcde"[i]}.`),
        ]),
      ),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --unstick");
      const last = await box.round(11, 90);
      for (const n of [1, 3, 5, 7, 9]) {
        const { chunksSent } = await box.round(n);
        assert.ok(chunksSent >= 19 && chunksSent < 100, `round ${n}: ${chunksSent}`);
        assert.match((await box.round(n + 1)).instruction, /repeated itself without end/);
      }
      assert.equal(box.peek("padded-4").length, 5000);
      assert.doesNotMatch(JSON.stringify(last.messages), /!!!|abcabc|😀|GGG/);
    },
  );

  scenario(
    "the tree, not the text of a command, says whether a round changed a file",
    {
      files: { "step.sh": "echo x >> work.txt", "src/a": "format" },
      script: rounds({
        last: 6,
        act: (n) => bash(n < 5 ? "sh step.sh" : "grep -rn format src > ../found"),
        report: () => "The step is made.",
      }),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --unstick");
      const { instructions } = await box.round(7);
      assert.deepEqual(
        instructions.map((text) => text.includes("stuck")),
        [false, false, false, false, false, true, true],
      );
    },
  );

  scenario(
    "without the option, none of this happens",
    {
      script: rounds({
        last: 10,
        report: () => `LOOP_DONE\n${"Go on. ".repeat(20)}`,
      }),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      const { instructions } = await box.round(11);
      assert.ok(instructions.every((text) => text.endsWith("must see.\n\nUse your tools.")));
    },
  );
});
