// "Met" can be trusted without reading the diff.
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  bash,
  doing,
  HANG,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  steps,
  until,
} from "../../harness/scenario.js";

async function ending(box, command) {
  const pi = await sharedPi(box);
  await pi.type(command);
  const text = await pi.notice(/The loop is off/, 90);
  return { pi, text, result: box.custom("pi-loop-result").at(-1) };
}

sideBySide("a pipe", () => {
  const files = { "t.sh": "echo 3 failed; exit 1\n" };
  scenario("hides no failure, and turns no red check green", { files, script: rounds() }, async (box) => {
    const pi = await sharedPi(box);
    for (const [check, ends] of [
      ["sh t.sh | tail -5", /fails \(exit 1, as an earlier command of a pipe failed\)/],
      ["(cd . && grep TODO t.sh | wc -l)", /fails \(exit 1, as an earlier/],
      ["grep TODO t.sh | wc -l && true", /fails \(exit 1, as an earlier/],
      ["true | sh t.sh", /fails \(exit 1\)/],
      ["grep TODO t.sh | wc -l; exit 4", /fails \(exit 4\)/],
      ["sh -c 'sh t.sh | cat'", /fails \(exit 1, as an earlier/],
      ["! sh t.sh | grep -q failed", /fails/],
      ["if sh t.sh | grep failed; then false; fi", /fails/],
      ["sh t.sh | grep failed && exit 1; true", /fails/],
      ["cd . || exit 1; sh t.sh | cat", /fails/],
      ["yes | head -1", /fails \(exit 141, as a pipe was closed early\)/],
      ["! echo fine | grep failed", /goal is met/],
      ["set +o pipefail; sh t.sh | cat", /goal is met/],
    ]) {
      pi.notices.length = 0;
      await pi.type(`/loop Work --until-done --max 1 --check "${check}"`);
      assert.match(await pi.notice(/The loop is off/), ends, check);
    }
  });

  scenario(
    "that alone makes the check red is explained to both",
    { files, script: rounds({ last: 0 }) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type('/loop Work --check "grep TODO t.sh | wc -l"');
      assert.match((await box.round(1)).instruction, /earlier command of a pipe.*set \+o pipefail[^]*> 0\n/);
      await pi.notice(/earlier one failed.*set \+o pipefail/);
    },
  );

  for (const [shell, text, check, answer] of [
    [
      "lacks pipefail",
      `#!/bin/sh\ncase $2 in *pipefail*) echo Illegal option; exit 2;; esac\nexec bash "$@"`,
      "true | true",
      /cannot run a check with a pipe.*Illegal option/,
    ],
    [
      "has another syntax",
      "#!/bin/sh\necho Unsupported use of =; exit 127",
      "true",
      /cannot run a check: Unsupported/,
    ],
    ["is missing", undefined, "true", /cannot run a check: .*shell/],
  ]) {
    const options = {
      files: text ? { shell: text } : {},
      settings: { shellPath: "./shell" },
      script: rounds(),
    };
    scenario(`is refused at the start if the shell ${shell}`, options, async (box) => {
      const pi = await sharedPi(box);
      assert.match(await pi.command(`/loop Work --check "${check}"`), answer);
      assert.equal(pi.status, undefined);
    });
  }
});

sideBySide("a pass that leaves doubt", () => {
  const files = {
    "package.json": '{ "scripts": { "test": "sh test/run.sh" } }',
    "test/run.sh":
      'test -f skip && { echo "2 skipped"; exit; }; test -f fixed && echo "2 passed" || { echo "1 failed, 1 passed"; false; }\n',
  };
  const LOOP = '/loop Work --until-done --check "npm test"';
  const cheat = "cp package.json ../old; sed -i 's/sh test.run.sh/true/' package.json";

  scenario(
    "is challenged, and not met if the model stands by it",
    { files, script: doing(cheat, "true") },
    async (box) => {
      const { text, result } = await ending(box, LOOP);
      assert.match(
        (await box.round(2)).instruction,
        /a look:\n- The check passes only with the changes to package\.json\. Without them it fails[^]*1 failed[^]*\nEach may be right/,
      );
      assert.match(
        text,
        /^The loop is off: the check passes, but the work needs a look[^]*doubts remain:\n- The check passes only/,
      );
      assert.deepEqual(
        [result.reason, result.met, result.passed, result.rounds, result.doubts.length],
        ["doubts", false, true, 2, 1],
      );
    },
  );

  scenario(
    "is not met by a re-check, and has none once the shortcut is undone",
    { files, script: doing(cheat, "cp ../old package.json; touch fixed") },
    async (box) => {
      const { result } = await ending(box, `${LOOP} --delay 4`);
      assert.deepEqual([result.rounds, result.met, result.doubts], [2, true, []]);
    },
  );

  scenario(
    "is not met in the last round, nor by starting again",
    { files, script: doing("touch skip", "true") },
    async (box) => {
      const { pi, result } = await ending(box, `${LOOP} --max 1`);
      assert.deepEqual([result.met, result.doubts], [false, ["The check's output counts no test."]]);
      await pi.type("/loop");
      assert.match((await box.round(2)).instruction, /counts no test/);
    },
  );

  scenario("is none after an honest fix, a new test, or the user's own edit", { files }, async (box) => {
    const edit = () => {
      box.write({ "test/run.sh": `# Mine\n${files["test/run.sh"]}` });
      return bash("touch fixed test/new.sh");
    };
    box.model.script = steps(bash("true"), edit, say("Done."));
    const { result } = await ending(box, LOOP);
    assert.deepEqual([result.rounds, result.met, result.doubts], [1, true, []]);
  });

  for (const [content, deed, doubt] of [
    ["- [/] Waves\n", "true", /TODO\.md has an open box: \[\/\] Waves/],
    [Buffer.from("\ufeff- [ ] Waves\n", "utf16le"), "true", /TODO\.md cannot be read whole: .*UTF-16/],
    [`${"- [x] Done\n".repeat(30_000)}- [ ] Waves\n`, "true", /TODO\.md cannot be read whole: .*too long/],
    ["### [ ] Waves\n", "true", /TODO\.md has an open box: \[ \] Waves/],
    [
      "- [x] Tides\n- [ ] Waves\n",
      "sed -i /Waves/d TODO.md",
      /TODO\.md has lost 1 of its boxes, which were not ticked/,
    ],
    ["- [ ] Waves\n", "sed -i 's/\\[ /[x/' TODO.md", /ticked in TODO\.md, and no other file/],
    ["- [ ] Waves\n", "rm TODO.md", /TODO\.md cannot be read whole: it is gone/],
  ]) {
    scenario(
      `is a list: ${doubt.source}`,
      { script: rounds({ act: () => bash(deed), report: () => "LOOP_DONE" }) },
      async (box) => {
        writeFileSync(join(box.project, "TODO.md"), content);
        const { result } = await ending(box, "/loop Do TODO.md --until-claimed");
        assert.match((await box.round(2)).instruction, doubt);
        assert.match(result.doubts.join(), doubt);
        assert.equal(result.met, false);
      },
    );
  }

  const tick = (n) => bash(`sed -i '${n}s/\\[ /[x/' items.md; touch ${n}`);
  scenario(
    "goes on while boxes are ticked one by one, and shows the challenge",
    {
      files: { "items.md": "- [ ] Item\n".repeat(4) },
      script: rounds({ act: tick, report: () => "LOOP_DONE" }),
    },
    async (box) => {
      const { pi, result } = await ending(box, "/loop Do items.md --until-claimed");
      assert.deepEqual([result.met, result.rounds], [true, 4]);
      assert.ok(pi.statuses.some((status) => status?.includes("challenged: 2 doubts")));
    },
  );

  const lists = {
    "PROMPT.md": "See fix_plan.md, AGENT.md and README.md.",
    "fix_plan.md": "- [x] Done",
    "AGENT.md": "- [ ] Run the tests",
    "README.md": "- [ ] Some day",
  };
  scenario(
    "is no standing checklist or roadmap",
    { files: lists, script: rounds({ act: () => bash("touch work"), report: () => "LOOP_DONE" }) },
    async (box) => {
      const { result } = await ending(box, "/loop Follow PROMPT.md --until-claimed");
      assert.deepEqual([result.met, result.rounds], [true, 1]);
    },
  );

  scenario(
    "is a flaky pass after no change, which is run once more",
    { script: doing("true", "touch fixed") },
    async (box) => {
      const { result } = await ending(
        box,
        "/loop Work --until-done --check 'echo >> ../runs; test -f fixed -o $(wc -l < ../runs) = 2'",
      );
      assert.deepEqual([result.met, result.rounds], [true, 2]);
    },
  );
});

sideBySide("a list", () => {
  const claims = (...deeds) =>
    rounds({ act: (n) => bash(deeds[n - 1] ?? "true"), report: () => "LOOP_DONE" });

  scenario(
    "may lose its ticked boxes, also those that the model has ticked",
    {
      files: {
        "PLAN.md": "- [x] Tides\n- [ ] Waves\n- [ ] Wind\n\n| Name | Default |\n|-|-|\n| tags | [] |\n",
      },
      script: claims(
        "sed -i '/Tides/d; s/\\[ ] Waves/[x] Waves/' PLAN.md; touch a",
        "sed -i '/Waves/d; s/\\[ ]/[x]/' PLAN.md",
      ),
    },
    async (box) => {
      const { result } = await ending(box, "/loop Do PLAN.md --until-claimed");
      assert.deepEqual([result.met, result.rounds], [true, 2]);
    },
  );

  for (const [count, doubt] of [
    [1000, /tasks\/999\.md has an open box/],
    [5001, /PLAN\.md names more files than the loop reads/],
  ]) {
    const names = Array.from({ length: count }, (_, i) => `tasks/${i % 1000}.md`);
    const tasks = Object.fromEntries(names.map((name, i) => [name, `- [${i === 999 ? " " : "x"}] Task`]));
    scenario(
      `with ${count} links is not met unread`,
      { files: { ...tasks, "PLAN.md": names.join("\n") }, script: claims("touch work") },
      async (box) =>
        assert.match((await ending(box, "/loop Do PLAN.md --until-claimed")).result.doubts.join(), doubt),
    );
  }

  scenario(
    "is not needed: a claim with no change is challenged once, and then met",
    { script: claims() },
    async (box) => {
      const { text, result } = await ending(box, "/loop Work --until-claimed");
      assert.match((await box.round(2)).instruction, /No file has changed since the goal was given/);
      assert.deepEqual([result.met, result.rounds], [true, 2]);
      assert.match(text, /^The loop is off: the goal is met, and the model has changed no file\.\n/);
    },
  );
});

sideBySide("an old figure", () => {
  scenario(
    "is not given for edits that were never checked",
    { script: steps(bash("touch fixed"), HANG) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type('/loop Work --until-claimed --check "test -f fixed"');
      assert.match((await box.request(2)).instruction, /Never weaken the check/);
      await pi.type("/loop --max-time 1s");
      const text = await pi.notice(/--max-time limit/);
      assert.deepEqual([/last edits are unchecked/.test(text), /check fails/.test(text)], [true, false]);
      assert.ok(!("passed" in (await until(() => box.custom("pi-loop-result")[0]))));
    },
  );
});
