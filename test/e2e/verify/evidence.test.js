// A claim meets evidence, and a failing check says why.
import {
  assert,
  bash,
  commitAll,
  pair,
  print,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  toldOf,
} from "../../harness/scenario.js";

const TODO = "\ufeff- [x] Lexer\r\n- [ ] Parser\r\n```\r\n- [ ] An example\r\n```\r\n  * [ ] Printer\r\n";
const claims = (act) => rounds({ act, report: () => "LOOP_DONE" });

sideBySide("evidence", () => {
  scenario(
    "a claim with open boxes is answered with the list, and not met if it stands",
    { files: { "TODO.md": TODO }, script: claims() },
    async (box) => {
      const { code, stderr } = await print(box, "/loop Do every item in TODO.md. --until-claimed --max 3");
      assert.deepEqual([code, box.state().iteration], [3, 2]);
      assert.match(
        (await box.round(2)).instruction,
        /a look:\n- .*\[ \] Parser\n- .*\[ \] Printer\nEach .*claim again/,
      );
      assert.match(
        stderr,
        /says that it is done, but the work needs a look[^]*doubts remain:\n.*Parser\n.*Printer/,
      );
    },
  );

  scenario(
    "with every box of --file ticked, the first claim stands",
    { files: { spec: TODO }, script: claims(() => bash("sed -i 's/\\[ \\]/[x]/' spec; touch work")) },
    async (box) => {
      const { code, stderr } = await print(box, "/loop Work --file spec --until-done");
      assert.deepEqual([code, box.state().iteration, /open/.test(stderr)], [0, 1, false]);
    },
  );

  const tagger = `export default (pi) => pi.on("before_provider_headers", ({ headers }) => { headers["x-tag"] = "mine"; });`;
  scenario(
    "the reviewer gets the specification and the changes within its window, headers and the thinking level",
    {
      files: { "spec.md": `Be brief.\n${"More words.\n".repeat(20_000)}` },
      extensions: { "tagger.js": tagger },
      reasoning: true,
      contextWindow: 16_000,
      compat: { sendSessionAffinityHeaders: true },
      script: pair(
        claims(() => bash("echo novelty > a; seq 50000 > z")),
        () => say("PASS"),
      ),
    },
    async (box) => {
      commitAll(box);
      const pi = await sharedPi(box);
      await pi.ask("set_thinking_level", { level: "low" });
      await pi.type("/loop Work --file spec.md --until-claimed --review judge --checkpoint");
      await pi.notice(/goal is met/);
      const { last, headers, body } = box.requests.at(-1);
      assert.match(
        last,
        /Specification: spec\.md\nBe brief[^]*since the start[^]*\+novelty[^]*final report\nLOOP_DONE/,
      );
      assert.ok(last.length < 24_000, `${last.length}`);
      assert.deepEqual([headers["x-tag"], body.reasoning_effort], ["mine", "low"]);
      assert.ok(Object.values(headers).includes((await pi.ask("get_state")).sessionId));
    },
  );

  const router = `export default (pi) => pi.registerVirtualModel({ provider: "scripted", id: "auto", name: "Auto",
    route: (_request, ctx) => ({ thinkingLevel: "off", model: ctx.modelRegistry.find("scripted", "judge") }) });`;
  scenario(
    "a virtual reviewer gets none of the worker's headers",
    {
      extensions: { "tagger.js": tagger, "router.js": router },
      script: pair(
        claims(() => bash("touch work")),
        () => say("PASS"),
      ),
    },
    async (box) => {
      await toldOf(box, "/loop Work --until-claimed --review scripted/auto");
      assert.deepEqual(
        box.requests.map(({ model, headers }) => `${model} ${headers["x-tag"]}`),
        ["worker mine", "worker mine", "judge undefined"],
      );
    },
  );

  scenario(
    "a timeout is named wherever the result is, and a red ending shows the output",
    { script: rounds() },
    async (box) => {
      const { stderr } = await print(
        box,
        `/loop Work --check "echo still building; sleep 9" --check-timeout 1 --max 1`,
      );
      assert.match(stderr, /^∞ loop #1\/1 .*timed out \(--check-timeout\)/m);
      assert.match(
        stderr,
        /loop is off[^]*\nThe check fails \(timed out after 1s; --check-timeout.*\n {2}still building\n/,
      );
      assert.match((await print(box, "/loop status")).stderr, /^1 .*✗ timeout/m);
      assert.match(box.requests[0].instruction, /timed out.*--check-timeout/);
    },
  );

  scenario(
    "without checkpoints too, /loop status names deleted files",
    { files: { "a.test.js": "x" }, script: rounds({ act: () => bash("rm a.test.js") }) },
    async (box) => {
      await print(box, `/loop Work --check "true" --max 1`);
      assert.match((await print(box, "--continue", "/loop status")).stderr, /^Round 1 deleted a\.test\.js$/m);
    },
  );
});

sideBySide("--until-claimed", () => {
  const script = rounds({
    act: (n) => bash(["true", "touch broken", "rm broken"][n - 1] ?? "ls"),
    report: (n) => (n === 2 || n === 3 ? "LOOP_DONE" : "Working."),
  });
  scenario(
    "it ends on a claim with a passing check, and a limit before that exits 3",
    { script },
    async (box) => {
      assert.equal(
        (await print(box, `/loop Work --until-claimed --check "test ! -f broken" --max 2`)).code,
        3,
      );
      assert.equal((await print(box, "--continue", "/loop")).code, 0);
      assert.deepEqual(
        box.custom("pi-loop-result").map(({ reason, met, passed }) => [reason, met, passed]),
        [
          ["rounds", false, false],
          ["done", true, true],
        ],
      );
      assert.equal(box.requests.length, 6);
    },
  );
});
