// What people type from habit, and what models answer.
import {
  assert,
  bash,
  count,
  print,
  rounds,
  scenario,
  sharedPi,
  sideBySide,
  steps,
} from "../../harness/scenario.js";

sideBySide("replies and checks", () => {
  const reports = ["## LOOP_DONE status: NOT reached", "LOOP_DONE: pending", "<promise>COMPLETE</promise>"];
  scenario(
    "a doubtful claim is not done, and the model is told how to make one",
    { script: rounds({ act: (n) => bash(`touch ${n}`), report: (n) => reports[n - 1] }) },
    async (box) => {
      const { code } = await print(box, "/loop Work --until-done --max 5");
      assert.deepEqual([code, box.requests.length], [0, 6]);
      assert.equal(count(box.requests.at(-1).text, "was not understood as a claim"), 2);
    },
  );

  const broken = "set -e\r\nfalse\r\nexit 0;\r\n";
  const files = {
    "check.sh": broken,
    "sub/t.sh": broken,
    "bom.sh": "\ufeffset -e\nfalse\nexit 0\n",
    "data.csv": "a,b\r\n",
  };
  scenario(
    "a script that the shell would misread is never a pass; CRLF data is no fault",
    { files, script: steps() },
    async (box) => {
      const pi = await sharedPi(box);
      const checks = [
        "timeout 60 bash check.sh",
        "CI=1 bash check.sh",
        "/bin/bash check.sh",
        "cd sub && bash t.sh",
        "env bash bom.sh",
      ];
      for (const [i, check] of checks.entries()) {
        await pi.type(`/loop Work --until-done --check "${check}"`);
        assert.match(
          (await box.request(i + 1)).instruction,
          /fails \(not run: \S+ (?:has CRLF|starts with a byte-order mark)/,
          check,
        );
        await pi.type("/loop-off-now");
        await pi.idle();
      }
      await pi.type(`/loop Work --until-done --check "grep -q a,b data.csv"`);
      assert.match(await pi.notice(/goal is met/), /use --until-claimed/);
    },
  );
});
