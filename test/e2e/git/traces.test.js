// What a take-back cannot undo is named, and other systems' files are taken back too.
import { mkdtempSync, readdirSync, rmSync, utimesSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  commitAll,
  doing,
  print,
  rows,
  scenario,
  sharedPi,
  sideBySide,
} from "../../harness/scenario.js";

const RED = `/loop Work --keep-best --check "test ! -f bad" --max 1`;

sideBySide("a take-back", () => {
  const files = { "server/code": "1", "server/.env": "key", ".gitignore": ".env\n" };
  scenario(
    "names ignored files in a moved folder, and another branch",
    { files, script: doing("git switch -qc trial; mv server backend; touch bad") },
    async (box) => {
      commitAll(box);
      const pi = await sharedPi(box);
      await pi.type(RED.replace("--max 1", "--max 2"));
      assert.match(
        (await box.round(2)).instruction,
        /could not be taken back.*backend\/, the switch to trial/,
      );
      assert.match(
        await pi.command("/loop-off-now"),
        /backend\/: it holds ignored files.*server\/\.env[^]*switch to trial: .*began on main/,
      );
      assert.deepEqual(["server/code", "backend/.env"].map(box.peek), ["1", "key"]);
    },
  );

  scenario(
    "leaves a file that was moved in from outside, and says so",
    { files: { "../data": "only copy" }, script: doing("mv ../data .; touch bad") },
    async (box) => {
      commitAll(box);
      const pi = await sharedPi(box);
      await pi.type(RED);
      await pi.notice(/taken back: bad[^]*This could not be taken back: data/);
      assert.equal(box.peek("data"), "only copy");
    },
  );

  scenario("is not promised in a folder that the repository ignores", { files: { a: "1" } }, async (box) => {
    const pi = await sharedPi(box);
    for (const rules of ["*project\n", "*\n", "*project/*\n"]) {
      rmSync(join(box.root, ".git"), { recursive: true, force: true });
      box.write({ "../.gitignore": `agent\n${rules}` });
      commitAll({ ...box, project: box.root });
      for (const command of [RED, "/loop Work --protect a"])
        assert.match(await pi.command(command), /ignores this folder.*git init/);
    }
    assert.equal(box.requests.length, 0);
  });
});

/** IGNORES_CASE may name a folder on a real file system that ignores case. Without it, macOS is simulated. */
function likeMacOS(box, files) {
  if (process.env.IGNORES_CASE) {
    box.project = mkdtempSync(join(process.env.IGNORES_CASE, "project-"));
    box.cleanups.push(() => rmSync(box.project, { recursive: true }));
  } else
    box.env.NODE_OPTIONS = `--require ${JSON.stringify(join(import.meta.dirname, "../../harness/like-macos.cjs"))}`;
  box.write(files);
  for (const name of Object.keys(files)) utimesSync(join(box.project, name), 1.5e9, 1.5e9);
}

sideBySide("as on Windows", () => {
  const files = {
    "test/a.txt": "mine",
    // Windows refuses to replace a file that another process has open.
    "../locked.cjs": `const fs = require("node:fs");
      const { renameSync } = fs;
      fs.renameSync = (path, dest) => {
        if (!String(dest).endsWith("a.txt")) return renameSync(path, dest);
        throw Object.assign(new Error("EPERM"), { code: "EPERM", path: String(path), dest: String(dest) });
      };
      require("node:module").syncBuiltinESMExports();`,
  };
  scenario(
    "a protected file that is open elsewhere holds the loop, and is named with that cause",
    { files, script: doing("echo theirs >test/a.txt") },
    async (box) => {
      commitAll(box);
      box.env.NODE_OPTIONS = `--require ${join(box.root, "locked.cjs")}`;
      box.env.MSYSTEM = "MINGW64";
      const { code, stderr } = await print(box, "/loop Work --protect test");
      assert.match(
        stderr,
        /test\/a\.txt cannot be put back \(EPERM\)\. It is probably open in another program/,
      );
      assert.match(stderr, /Resume with: MSYS_NO_PATHCONV=1 pi -p --continue \/loop/);
      assert.deepEqual([code, box.requests.length], [1, 2]);
    },
  );
});

sideBySide("as on macOS", () => {
  const files = {
    "Readme.md": "words",
    "Src/code": "1",
    "Src/.env": "key",
    "Docs/page": "2",
    ".gitignore": ".env\n",
  };
  const rename = (from, to) => `mv ${from} between; mv between ${to}`;
  const deeds = [rename("Readme.md", "README.md"), rename("Src", "src"), rename("Docs", "docs"), "touch bad"];
  scenario(
    "a rename that only changes case is taken back",
    { script: doing(deeds.join(";")) },
    async (box) => {
      likeMacOS(box, files);
      commitAll(box);
      const { stderr } = await print(box, RED);
      assert.deepEqual(
        readdirSync(box.project).toSorted(),
        [".git", ".gitignore", "Docs", "Readme.md", "Src"],
        stderr,
      );
      assert.deepEqual(Object.keys(files).map(box.peek), Object.values(files));
    },
  );

  const script = doing(
    "cp -p Readme.md lost; touch bad",
    "cp -p Readme.md kept",
    "mv Src/.env secret; touch bad",
  );
  scenario(
    "a copy with its source's times is the round's, and a moved ignored file is not",
    { script },
    async (box) => {
      likeMacOS(box, files);
      const git = commitAll(box);
      await print(box, RED.replace("--max 1", "--max 3"));
      assert.deepEqual(
        rows(box).map(({ fate }) => fate),
        ["back", "kept", "back"],
      );
      assert.deepEqual(["lost", "kept", "secret"].map(box.peek), [false, "words", "key"]);
      await print(box, "/loop-branch night");
      assert.equal(git("diff", "--name-only", "main", "night"), "kept\n");
    },
  );
});
