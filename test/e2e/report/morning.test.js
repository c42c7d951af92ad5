// Nothing that the user needs in the morning is left out.
import { execFileSync } from "node:child_process";
import {
  assert,
  bash,
  commitAll,
  doing,
  pair,
  print,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  SMALL_HISTORY,
  until,
} from "../../harness/scenario.js";

async function ending(box, command) {
  const pi = await sharedPi(box);
  await pi.type(command);
  return { pi, text: await pi.notice(/The loop is off/, 90), result: box.custom("pi-loop-result")[0] };
}

sideBySide("the morning", () => {
  for (const [deed, shown] of [
    ["echo its > old; git commit -qam Its", /\+its/],
    ["mkdir src; touch src/new", /src\/new/],
    ["echo its > old; touch new", /\+its[^]*\?\? new/],
  ]) {
    scenario(
      `the next command shows the work of: ${deed}`,
      { files: { old: "1" }, script: doing(deed) },
      async (box) => {
        commitAll(box);
        const [, command] = /to read the work: (.*)/.exec((await ending(box, "/loop Work --max 1")).text);
        assert.match(execFileSync("sh", ["-c", command], { cwd: box.project, encoding: "utf8" }), shown);
      },
    );
  }

  scenario(
    "says where no file has changed",
    { files: { ".gitignore": "out" }, script: doing("touch out") },
    async (box) => {
      commitAll(box);
      assert.match(
        (await ending(box, "/loop Work --max 1")).text,
        /No file has changed, leaving aside what git ignores/,
      );
    },
  );

  const reports = [
    "LOOP_NOTE: Two bugs remain:\n\n- The lexer\n- The parser\n\nLOOP_BLOCKED: No key for S3",
    "Did other work.",
  ];
  scenario(
    "has a note's list, an earlier block and the paths that were put back",
    {
      files: { "test/a": "1" },
      script: rounds({ act: (n) => bash(n === 1 ? "rm test/a" : "true"), report: (n) => reports[n - 1] }),
    },
    async (box) => {
      commitAll(box);
      const { text, result } = await ending(box, "/loop Work --protect test --max 2");
      assert.match(
        text,
        /put back: test\/a\n[^]*remain:\n {2}- The lexer\n {2}- The parser\n[^]*blocked by:\n- Round 1: No key for S3/,
      );
      assert.deepEqual([result.blocks, result.needs], [[{ round: 1, text: "No key for S3" }], undefined]);
    },
  );

  scenario(
    "calls a round that a limit has cut unfinished, and ends with the next command",
    { script: () => bash("touch a") },
    async (box) => {
      const { code, stderr } = await print(box, "/loop Work --max-cost 0.1");
      assert.match(stderr, /Round 1 was cut short, so its work is unfinished[^]*\nNext, .*\n$/);
      assert.equal(code, 0);
    },
  );

  const claims = pair(rounds({ act: (n) => bash(`touch ${n}`), report: () => "LOOP_DONE", last: 10 }), () =>
    say("FAIL: no"),
  );
  scenario("calls the user when the reviewer keeps refusing", { script: claims }, async (box) => {
    const pi = await sharedPi(box);
    await pi.type("/loop Work --until-claimed --review judge");
    await pi.notice(/reviewer has refused 10 claims in a row/, 90);
  });

  scenario(
    "is foretold if the check of --until-claimed is red from the start",
    { script: doing() },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type('/loop Work --until-claimed --check "false"');
      await pi.notice(/fails before round 1/);
    },
  );

  const night = doing("echo 7 > n", "echo 2 > n");
  scenario(
    "lets the model see the take-backs, scores and ending, and no rule, also after a compaction",
    {
      files: { n: "5" },
      settings: SMALL_HISTORY,
      script: (request) => (request.last.endsWith("achieve?") ? say("Much.") : night(request)),
    },
    async (box) => {
      commitAll(box);
      const { pi } = await ending(box, "/loop Work --keep-best --check 'echo SCORE: $(cat n)' --max 2");
      const facts = /round 1: .*score 7, kept[^]*round 2: .*score 2, taken back[^]*--max limit[^]*best 7/;
      await pi.type("What did you achieve?");
      const { text } = await box.request(5);
      assert.deepEqual([facts.test(text), /Never ask permission|Make one attempt/.test(text)], [true, false]);
      await pi.idle();
      await pi.ask("compact");
      await pi.type("And what did you achieve?");
      await until(() => box.requests.find(({ last }) => last.startsWith("And")));
      assert.match(
        box.requests
          .slice(5)
          .map((request) => request.text)
          .join(),
        facts,
      );
    },
  );
});
