// What people type from habit, and what models answer.
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  bash,
  count,
  doing,
  held,
  pipe,
  print,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  startPi,
  steps,
} from "../../harness/scenario.js";

sideBySide("commands", () => {
  scenario(
    "--file takes a path that begins with @ as it is, if that exists",
    { files: { "@types/spec.md": "x" }, script: rounds({ last: 0 }) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Mend it --file @types/spec.md");
      assert.match((await box.request(1)).instruction, /Mend it[^]*specification in @types\/spec\.md/);
    },
  );
  scenario(
    "a word for stop never starts a loop, and a unit may follow a space",
    { script: steps() },
    async (box) => {
      const pi = await sharedPi(box);
      assert.match(await pi.command("/loop cancel"), /already off/);
      assert.match(await pi.command("/loop 5m check the deploy"), /use --delay[^]*Goal: 5m check the deploy/);
      await box.request(1);
      assert.match(await pi.command("/loop --delay 5 min"), /Goal: 5m check the deploy\nOptions: --delay 5m/);
      assert.match(await pi.command("/loop Kill it!"), /you stopped it/);
      assert.deepEqual([box.state().goal, box.requests.length], ["5m check the deploy", 1]);
    },
  );

  const reply = held();
  scenario(
    "a pause keeps the count, the spend and the limits, also over a restart",
    { script: steps(bash("true"), reply) },
    async (box) => {
      let pi = await startPi(box);
      await pi.type("/loop Work --max 3");
      await box.request(2);
      assert.match(await pi.command("/loop pause"), /pauses after this round/);
      reply.release(say("One."));
      await pi.shows(/#1 paused/);
      await pi.kill();
      box.model.script = rounds();
      pi = await startPi(box, "--continue");
      await pi.shows(/#1 paused/);
      await box.staysQuiet(2.5);
      assert.match(await pi.command("/loop resume"), /resumed, with 1 round and \$0\.20/);
      assert.match(await pi.notice(/--max limit/), /3 rounds, \$0\.60/);
      assert.equal(box.requests.length, 6);
    },
  );

  const spec = "Add a flag.\nDocument --max 99 and /loop help";
  scenario(
    "a pipe or an @file is part of the goal, and holds no options",
    { files: { "spec.md": spec }, script: rounds() },
    async (box) => {
      for (const [input, ...files] of [[`${spec}\n`], [undefined, "@spec.md"]]) {
        box.requests.length = 0;
        const { code, stderr } = await pipe(box, input, ...files, "/loop Build this --max 2");
        assert.deepEqual([code, box.requests.length], [0, 4], stderr);
        assert.ok(box.requests[0].instruction.includes(spec));
        assert.match(box.requests[0].instruction, /\n\nBuild this\n\n1\./);
      }
    },
  );

  scenario(
    "attached text that mentions /loop leaves a prompt a prompt",
    { script: () => say("An answer.") },
    async (box) => {
      for (const input of ["See\n/loop Work --max 1\n", "/loop Work --max 1\n"]) {
        box.requests.length = 0;
        const { code, stdout } = await pipe(box, input, "Explain this");
        assert.deepEqual([code, stdout, box.requests.length], [0, "An answer.\n", 1]);
        assert.match(box.requests[0].last, /\/loop Work --max 1\s*Explain this$/);
      }
    },
  );

  scenario(
    "a skill or a template is expanded as Pi expands it, once",
    { script: () => say("Fine.") },
    async (box) => {
      const [skill, template] = ["skills/tidy/SKILL.md", "prompts/mend.md"].map((name) =>
        join(box.home, name),
      );
      for (const folder of ["skills/tidy", "prompts"]) mkdirSync(join(box.home, folder), { recursive: true });
      writeFileSync(skill, "---\nname: tidy\ndescription: Tidy up\n---\nTidy with --max 9 care.\n");
      writeFileSync(template, "---\ndescription: Mend\n---\nMend $1 in ${2:-src}, not ${3:-docs}; all: $@");
      const pi = await sharedPi(box);
      for (const goal of [
        "/skill:tidy the parser",
        '/mend "the lexer" lib',
        "/etc/hosts is parsed wrongly",
      ]) {
        const sent = box.requests.length;
        await pi.type(goal);
        const byPi = (await box.request(sent + 1)).last;
        await pi.idle();
        await pi.type(`/loop ${goal} --max 1`);
        await box.request(sent + 2);
        await pi.idle();
        assert.equal(box.state().goal, byPi);
      }
      assert.match(box.requests[3].instruction, /Mend the lexer in lib, not docs/);
    },
  );

  scenario(
    "a --file that disappears is named to the user once, and to the model while it is gone",
    { files: { "SPEC.md": "x" }, script: doing("rm SPEC.md", "true", "touch SPEC.md", "ls") },
    async (box) => {
      const { stderr } = await print(box, "/loop Build it --file @SPEC.md --max 4");
      assert.equal(count(stderr, "SPEC.md has disappeared"), 1);
      assert.deepEqual(
        box.requests.at(-1).instructions.map((text) => text.includes("SPEC.md is missing")),
        [false, true, true, false],
      );
    },
  );
});
