// What has changed, in a loop without checkpoints.
import {
  assert,
  bash,
  commitAll,
  rounds,
  scenario,
  sideBySide,
  sharedPi,
  startPi,
  until,
} from "../../harness/scenario.js";

sideBySide("a plain loop", () => {
  scenario(
    "asks git only as it starts and ends",
    { files: { ".git/HEAD": "", "bin/git": "#!/bin/sh\necho >> ../git-ran\nexit 1\n" }, script: rounds() },
    async (box) => {
      box.env.PATH = `${box.project}/bin:${box.env.PATH}`;
      const pi = await startPi(box);
      box.write({ "../git-ran": "" });
      await pi.type("/loop Work --max 5");
      await pi.notice(/--max limit/);
      assert.equal(box.peek("../git-ran").length, 2, "twice at the start, where it fails, and so not again");
    },
  );

  scenario(
    "is not slowed while the same call makes new files",
    { script: rounds({ act: () => bash("mktemp -p . >/dev/null") }) },
    async (box) => {
      commitAll(box);
      const pi = await sharedPi(box);
      await pi.type("/loop Work --max 9");
      await pi.notice(/--max limit/);
      assert.ok(box.requests.every(({ instruction }) => !instruction.includes("nothing new")));
    },
  );

  scenario(
    "is slowed when it looks at finished work in one of seven ways",
    { script: rounds({ act: (n) => bash(`echo ${n % 7}`) }) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      const told = await until(() =>
        box.requests.find(({ instruction }) => instruction.includes("nothing new")),
      );
      assert.equal(told.round, 11);
    },
  );
});
