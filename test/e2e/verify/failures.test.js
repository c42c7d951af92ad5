// What the model and the user learn from the check's output.
import { readFileSync } from "node:fs";
import {
  assert,
  attention,
  bash,
  commitAll,
  doing,
  LISTENER,
  prefixBreaks,
  rounds,
  rows,
  scenario,
  sharedPi,
  sideBySide,
  until,
  write,
} from "../../harness/scenario.js";

const jest = readFileSync(new URL("../../fixtures/outputs/jest.txt", import.meta.url), "utf8");

sideBySide("the check's output", () => {
  scenario(
    "gives the failure, however much follows it; a pass is one line",
    { files: { jest }, script: rounds() },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type('/loop Work --check "seq 90000; cat jest; seq 90000; false" --max 1');
      for (const text of [await pi.notice(/--max limit/), box.requests[0].instruction])
        assert.match(text, /applies the discount[^]*Expected: 90[^]*90000/);
      assert.ok(box.requests[0].instruction.length < 6000);
      assert.ok((await pi.notice(/--max limit/)).split("\n").length <= 24);
      await pi.type('/loop Work --check "seq 150; echo SCORE: 7" --until-claimed --max 1');
      assert.match((await box.round(2)).instruction, /passes \(exit 0\)\.\n\nScore: 7 /);
    },
  );

  const files = {
    "PROMPT.md": "Follow docs/PLAN.md",
    "docs/PLAN.md": "- [ ] The lexer\nSee ../DEEP.md",
    "DEEP.md": "- [ ] Too deep",
  };
  scenario(
    "is not all: a list that a named file names is found",
    { files, script: rounds({ report: () => "LOOP_DONE" }) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop 完成PROMPT.md中的任务 --until-claimed");
      assert.match(
        (await box.round(2)).instruction,
        /a look:\n- docs.PLAN\.md has an open box: \[ \] The lexer\nEach/,
      );
    },
  );
});

sideBySide("a failure that outlives an edit", () => {
  const check = `--check 'echo "$(cat count) failed in 0.$RANDOM s at $(date +%T)"; false'`;
  const edits = rounds({ last: 12, act: (n) => bash(`echo ${n} > code; echo ${n < 3 ? 3 - n : 1} > count`) });
  scenario(
    "is named, a falling count is not, and ten rounds call the user",
    { files: { count: "3" }, extensions: LISTENER, script: edits },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(`/loop Work ${check}`);
      await box.round(13);
      const told = box.requests.filter(
        ({ afterTool, instruction }) => !afterTool && /another approach/.test(instruction),
      );
      assert.equal(told[0].round, 4);
      assert.deepEqual([attention(pi), prefixBreaks(box.requests)], [["plateau"], 0]);
      await pi.notice(/same way for 10 rounds/);
    },
  );

  scenario(
    "is stuck under --unstick, and a copy brings a handover at once",
    { files: { count: "1" }, script: rounds({ last: 2, act: () => write("code", "wrong") }) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(`/loop Work ${check} --unstick`);
      const [second, third] = [await box.round(2), await box.round(3)];
      assert.match(second.instruction, /You are stuck/);
      assert.deepEqual(
        [second, third].map(({ body }) => JSON.stringify(body).includes("wrong")),
        [true, false],
      );
    },
  );

  scenario("is not spoken of once the check passes", { script: doing("echo 1 > code") }, async (box) => {
    const pi = await sharedPi(box);
    await pi.type('/loop Work --check "echo no; test -e ../mended" --delay 3s');
    await until(() => rows(box).length === 1);
    box.write({ "../mended": "" });
    assert.match((await box.round(2)).instruction, /passes \(exit 0\)[^]*Use your tools\.$/);
  });

  for (const options of ["", "--checkpoint"]) {
    scenario(
      `is not one after a write that changed nothing ${options}`,
      { files: { code: "same\n" }, script: rounds({ last: 2, act: () => write("code", "same\n") }) },
      async (box) => {
        commitAll(box);
        const pi = await sharedPi(box);
        await pi.type(`/loop Work --check "echo no; false" ${options}`);
        assert.doesNotMatch((await box.round(2)).instruction, /just as it did|again/);
        assert.match(
          (await box.round(3)).instruction,
          /tools\.\n\nThe last round only made the edits of an earlier one again, and changed no file\. The check fails with that content, so try another approach\.$/,
        );
      },
    );
  }
});
