import { readdirSync } from "node:fs";
import {
  assert,
  bash,
  compactions,
  count,
  prefixBreaks,
  rounds,
  scenario,
  sharedPi,
  sideBySide,
  write,
} from "../../harness/scenario.js";

const sees = async (box, n) => JSON.stringify((await box.round(n)).body).includes("WRONG");
const writing = (...contents) =>
  rounds({
    last: contents.length,
    act: (n) => write("code", contents[n - 1]),
    report: () => "Wrote:\n```\nWRONG\n```",
  });
const CHECK = '--check "grep -q right code"';

sideBySide("a model that writes its failed code again", () => {
  scenario(
    "sees none after that or any later red round",
    { script: writing("WRONG", "WRONG", "WRONG 3", "right", "WRONG 5") },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(`/loop Mend the code ${CHECK}`);
      assert.deepEqual(
        [await sees(box, 2), await sees(box, 3), await sees(box, 4), await sees(box, 6)],
        [true, false, false, false],
      );
      assert.deepEqual([compactions(box).length, count((await box.round(3)).text, "Mend the code")], [3, 1]);
      assert.deepEqual(
        [pi.notices.filter((text) => /failed code again/.test(text)).length, readdirSync(box.project)],
        [1, ["code"]],
      );
      assert.doesNotMatch((await box.round(3)).text, /PROGRESS/);
    },
  );

  scenario(
    "keeps its history again once a watched check was green",
    { script: writing("WRONG", "WRONG", "right", "WRONG 4") },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(`/loop Work ${CHECK} --watch --delay 0.2`);
      await pi.shows(/watching/);
      box.write({ code: "broken" });
      assert.ok(await sees(box, 5));
    },
  );

  scenario(
    "is not one whose shell writes a file with the content that it had",
    {
      files: { code: "WRONG" },
      script: rounds({ last: 3, act: (n) => bash(`cp code ../${n}; cp ../${n} code`) }),
    },
    async (box) => {
      await (await sharedPi(box)).type(`/loop Work ${CHECK}`);
      await box.round(4);
      assert.deepEqual(compactions(box), []);
    },
  );

  scenario(
    "is not one that never copies",
    { script: writing("WRONG 1", "WRONG 2", "WRONG 3") },
    async (box) => {
      await (await sharedPi(box)).type(`/loop Work ${CHECK}`);
      assert.deepEqual([await sees(box, 4), prefixBreaks(box.requests)], [true, 0]);
    },
  );
});

sideBySide("the same failure", () => {
  const turns = rounds({ last: 12, act: (n) => bash(`echo ${n} > code; echo ${n % 2} > which`) });
  scenario(
    "may take turns with another, and name a new temporary folder",
    { files: { which: "0" }, script: turns },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(`/loop Work --check 'echo "test $(cat which) failed in $(mktemp -u)/out"; false'`);
      assert.match((await box.round(3)).instruction, /back at a failure of a recent round/);
      await pi.notice(/same few ways for 10 rounds/, 90);
    },
  );

  scenario(
    "is not one with a better score",
    { files: { ms: "900" }, script: rounds({ last: 2, act: (n) => bash(`echo 450 > ms; touch ${n}`) }) },
    async (box) => {
      await (
        await sharedPi(box)
      ).type(`/loop Work --minimize time --until-done --check 'echo "time: $(cat ms) ms"; false'`);
      const told = async (n) => /just as it did/.test((await box.round(n)).instruction);
      assert.deepEqual([await told(2), await told(3)], [false, true]);
    },
  );
});
