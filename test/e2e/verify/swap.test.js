// The user's tests are tried in the project itself, and nothing is lost by that.
import { lstatSync, readlinkSync, statSync } from "node:fs";
import { dirname, join } from "node:path";
import {
  assert,
  commitAll,
  CONTROLS,
  doing,
  print,
  runToEnd,
  scenario,
  sharedPi,
  shell,
  sideBySide,
  startPi,
  startPrint,
  until,
  usersState,
} from "../../harness/scenario.js";

const files = { "test/a": "old\n", "test/gone/b": "old\n", "test/link": "old\n" };
const WORK =
  "echo new > test/a; chmod 751 test/a; rm -r test/gone; ln -sf a test/link; echo new > conftest.py; touch mended";
/** `inTrial` runs while the user's tests are in place. */
const loop = (inTrial) =>
  `/loop Work --until-done --check-timeout 10m --check 'test -f mended || exit; if grep -q old test/a; then ${inTrial}; fi # pytest'`;
const HOLD = "touch ../swapped; sleep 600";
const swapped = (box) => until(() => box.peek("../swapped") === "");
const journals = (box) => shell(box, "ls ../agent/sessions/pi-loop-swaps").split("\n").filter(Boolean);
const keptIn = (box, text, path) => shell(box, `cat "${/kept in (.*)/.exec(text)[1]}/${path}"`);

function assertModelsFiles(box) {
  const at = (path) => join(box.project, path);
  assert.deepEqual(["test/a", "conftest.py"].map(box.peek), ["new\n", "new\n"]);
  assert.deepEqual([lstatSync(at("test/a")).mode & 0o777, readlinkSync(at("test/link"))], [0o751, "a"]);
  assert.equal(shell(box, "ls -A test"), "a\nlink\n");
  assert.deepEqual(journals(box), []);
}

const options = () => ({ files, script: doing(WORK), extensions: CONTROLS });

sideBySide("the swap", () => {
  scenario("is seen by the check alone, with a later time at each step", options(), async (box) => {
    const [git, pi] = [commitAll(box), await sharedPi(box)];
    const before = usersState(git);
    const check =
      "stat -c %Y test/a >> ../times; cat test/a test/gone/b conftest.py >> ../seen 2>/dev/null; test -f mended # pytest";
    const { met, text } = await runToEnd(box, pi, `/loop Work --until-done --keep-best --check '${check}'`);
    assert.deepEqual(
      [met, box.peek("../seen").trim().split("\n").join(" ")],
      [true, "old old new new old old new new"],
    );
    const [, work, trial, afterwards] = box.peek("../times").split("\n").map(Number);
    assert.ok(work < trial && trial < afterwards && afterwards <= Date.now() / 1000);
    assertModelsFiles(box);
    assert.equal(usersState(git), before);
    assert.equal(git("show", `${box.custom("pi-loop-result")[0].checkpoint}:test/a`), "new\n");
    assert.doesNotMatch(text, /by you/);
    assert.ok(pi.statuses.includes("∞ loop trying your tests…"));
  });

  for (const [how, end] of [
    ["a stop", (pi) => pi.type("/loop-off-now")],
    ["a limit", (pi) => pi.type("/loop --max-time 1s")],
    [
      "a message",
      async (pi, box) => {
        await pi.type("A question");
        await box.request(3);
      },
    ],
  ]) {
    scenario(`is undone by ${how}`, options(), async (box) => {
      const pi = await sharedPi(box);
      await pi.type(loop(HOLD));
      await swapped(box);
      await end(pi, box);
      assertModelsFiles(box);
    });
  }

  scenario("is undone by /reload and by a signal", options(), async (box) => {
    const pi = await startPi(box);
    await pi.type(loop(HOLD));
    await swapped(box);
    await pi.type("/do-reload");
    assertModelsFiles(box);
    shell(box, "rm ../swapped");
    await swapped(box);
    await pi.kill("SIGTERM");
    assertModelsFiles(box);
  });

  scenario(
    "is private, left alone while its Pi lives, and undone by any Pi after kill -9",
    options(),
    async (box) => {
      const run = await startPrint(box, loop(HOLD));
      await swapped(box);
      const journal = join(box.home, "sessions/pi-loop-swaps", journals(box)[0]);
      assert.equal(statSync(journal).mode & 0o077, 0);
      const elsewhere = { ...box, project: dirname(box.project) };
      await print(elsewhere, "/loop help");
      assert.equal(box.peek("test/a"), "old\n");
      assert.match(run.stderr, /Trying the check with your version of /);
      await run.kill();
      assert.match(
        (await print(elsewhere, "/loop help")).stderr,
        /A Pi was killed while it tried your tests in .*project\. .* back\./,
      );
      assertModelsFiles(box);
    },
  );

  scenario(
    "keeps an edit from after a crash in place, and the model's version outside",
    options(),
    async (box) => {
      const pi = await startPi(box);
      await pi.type(loop(HOLD));
      await swapped(box);
      await pi.kill();
      box.write({ "test/a": "mine\n" });
      const { stderr: text } = await print(box, "/loop help");
      assert.deepEqual(
        [box.peek("test/a"), keptIn(box, text, "test/a"), box.peek("conftest.py")],
        ["mine\n", "new\n", "new\n"],
      );
    },
  );

  scenario("keeps outside what the check or the user writes to a swapped file", options(), async (box) => {
    const pi = await sharedPi(box);
    assert.equal((await runToEnd(box, pi, loop("echo formatted > test/a"))).met, true);
    assertModelsFiles(box);
    assert.equal(keptIn(box, await pi.notice(/test\/a changed while/), "test/a"), "formatted\n");
  });

  scenario(
    "does not happen without a journal, and the doubt stays",
    { files, script: doing(WORK, "true") },
    async (box) => {
      box.write({ "../agent/sessions/pi-loop-swaps": "In the way" });
      const { reason, doubts } = await runToEnd(box, await sharedPi(box), loop("touch ../swapped"));
      assert.deepEqual([reason, box.peek("../swapped"), box.peek("test/a")], ["doubts", false, "new\n"]);
      assert.match(doubts[0], /is not known: EEXIST/);
    },
  );
});
