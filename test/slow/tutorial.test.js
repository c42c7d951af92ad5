// Replays docs/tutorial.md: its shell commands, what it types into Pi, and the output that it shows.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../harness/sandbox.js";
import {
  assert,
  bash,
  paste,
  runToEnd,
  say,
  scenario,
  shell,
  sideBySide,
  startPi,
  steps,
} from "../harness/scenario.js";

const PAGE = readFileSync(join(ROOT, "docs/tutorial.md"), "utf8");
const blocks = (kind) =>
  Array.from(PAGE.matchAll(new RegExp(`^\`\`\`${kind}\\n([^]*?)\\n\`\`\`$`, "gm")), ([, text]) => text);
/** Commits and times differ from run to run. */
const stable = (text) => text.replace(/\b[\da-f]{7,40}\b/g, "COMMIT").replace(/duration_ms [\d.]+/g, "TIME");

const ACCENTS = String.raw`sed -i 's/title\./title.normalize("NFD").replace(\/\\p{M}\/gu, "")./' slug.mjs
  echo 'test("an accent", () => assert.equal(slug("Café"), "cafe"));' >> slug.test.mjs; sed -i '1s/ ]/x]/' TODO.md`;
const HYPHENS = `sed -i 's/"_"/"-"/; s/good_night/good-night/' slug.mjs slug.test.mjs; sed -i 's/ ]/x]/' TODO.md`;

sideBySide("the tutorial", () => {
  scenario("goes as it is written", {}, async (box) => {
    box.write({
      "../.gitconfig": "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n",
    });
    shell(box, blocks("sh")[0]);
    box.cwd = join(box.project, "slug");
    const pi = await startPi(box);
    let panel;
    box.model.script = steps(
      bash(ACCENTS),
      say("Accents are dropped.\nLOOP_NOTE: Letters such as ß have no accent to drop, and stay."),
      async () => {
        await pi.shows(/∞ loop/, 2);
        panel = pi.panel.join("\n");
        return bash(HYPHENS);
      },
      say("Words are joined with a hyphen, and both items are done.\nLOOP_DONE"),
      say("The old test expects an underscore, which the list asks me to replace.\nLOOP_DONE"),
    );
    const [start, accept, makeBranch] = blocks("loop");
    const { text: ending } = await runToEnd(box, pi, start);
    const { text: accepted, met } = await runToEnd(box, pi, accept);
    const branch = await pi.command(makeBranch);
    assert.deepEqual([panel, ending, accepted, branch].map(stable), blocks("output").map(stable));
    assert.ok(met && ending.endsWith(accept));
    paste(box, "To bring the work into your branch", branch);
    assert.equal(shell(box, "git status --short; git log --format=%s | wc -l").trim(), "3");
  });
});
