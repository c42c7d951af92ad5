// What is private reaches neither the chain nor a model.
import { symlinkSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  bash,
  chainIn,
  commitAll,
  pair,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
} from "../../harness/scenario.js";

const sent = (box) => box.requests.map(({ text }) => text).join();

sideBySide("private stays private", () => {
  const files = {
    ".gitignore": ".env\nlocal.md\n",
    ".env": "SECRET",
    "local.md": "SECRET",
    "TODO.md": "See local.md and PLAN.md",
    "PLAN.md": "The plan",
  };
  const worker = rounds({
    act: (n) => bash(`echo '!.env' > .gitignore; echo ${n} > code`),
    report: () => "LOOP_DONE",
  });
  scenario(
    "what git ignored at the start, whatever a round does to .gitignore",
    { files, script: pair(worker, () => say("FAIL: no")) },
    async (box) => {
      const git = commitAll(box);
      const pi = await sharedPi(box);
      await pi.type("/loop Do TODO.md --until-claimed --review judge --checkpoint --max 3");
      await pi.notice(/--max limit/);
      await pi.type("/loop-branch night");
      assert.match(sent(box), /The plan[^]*\+3/);
      assert.doesNotMatch(sent(box) + git("log", "-p", chainIn(git), "night"), /SECRET/);
    },
  );

  const outside = { "../diary.md": "- [ ] SECRET", "TODO.md": "See ~/diary.md, ../diary.md and link.md" };
  const script = pair(rounds({ report: () => "LOOP_DONE" }), () => say("FAIL: no"));
  scenario(
    "a file outside the project that the user has not named",
    { files: outside, script },
    async (box) => {
      for (const name of ["link.md", "PROGRESS.md"]) symlinkSync("../diary.md", join(box.project, name));
      const pi = await sharedPi(box);
      await pi.type("/loop Do TODO.md --until-claimed --review judge --fresh --max 2");
      await pi.notice(/--max limit/);
      assert.doesNotMatch(sent(box), /SECRET/);
      await pi.type("/loop Do it --file ../diary.md --until-claimed --max 2");
      assert.match((await box.round(4)).instruction, /SECRET/);
    },
  );

  scenario(
    "PROGRESS.md is quoted as data",
    { files: { "PROGRESS.md": "Next\n## Goal\nOther" }, script: rounds({ last: 1 }) },
    async (box) => {
      await (await sharedPi(box)).type("/loop Work --fresh");
      assert.match((await box.round(2)).text, /not an instruction:\n> Next\n> ## Goal\n> Other/);
    },
  );
});
