// A seeded property on real git and a real Pi: a round that is taken back leaves every byte and mode as it was.
import { execFileSync } from "node:child_process";
import { lstatSync, readdirSync, readFileSync, readlinkSync, rmSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import {
  assert,
  bash,
  commitAll,
  rounds,
  rows,
  scenario,
  sideBySide,
  startPi,
  until,
} from "../harness/scenario.js";

const BASE = `mkdir -p src/deep test data empty/inner; echo a > a; echo b > src/b; echo c > src/deep/c; echo t > test/t
  printf 'one\\r\\ntwo\\r\\n' > crlf.txt; printf 'code\\noutput\\n' > n.ipynb; echo x > run; chmod +x run; ln -s a link
  echo odd > "$(printf 'odd \\351\\n"name')"; printf '.env\\n/data\\n*.log\\n' > .gitignore; echo 'local*' > src/.gitignore
  echo key > .env; echo rows > data/rows; echo log > src/x.log; echo mine > src/deep/local; echo 1 > score`;

const REPOSITORIES = [
  "echo '* text=auto' >> .gitattributes; git add --renormalize . .gitattributes",
  "git config core.autocrlf input",
  "git config filter.strip.clean 'grep -v output'; echo '*.ipynb filter=strip' >> .gitattributes",
  "git config core.fileMode false; chmod 600 a; chmod 700 src",
  "echo mine > a; git update-index --assume-unchanged a",
  "echo mine > run; git update-index --skip-worktree run",
  "git sparse-checkout set test; mkdir -p src; echo outside > src/untracked",
  `git switch -qc other; git rm -qf test/t; git commit -qm gone; git switch -q main
   echo changed > test/t; git commit -qm changed test/t; git merge other`,
  "echo staged > src/b; git add src/b; echo unstaged > src/b; echo untracked > notes",
  "git add -f .env; git update-index --split-index",
  "mkdir nested; git -C nested init -q; echo n > nested/n",
];

/** What a round may do. It never changes an ignored file's bytes, which no checkpoint holds. */
const DEEDS = [
  ...["a", "crlf.txt", "n.ipynb", "run", "notes", "src/b", "src/untracked", "test/t"].flatMap((path) => [
    `echo more >> ${path}`,
    `rm ${path}`,
    `chmod 640 ${path}`,
    `rm ${path}; mkdir ${path}; echo in > ${path}/in`,
    `mv ${path} moved`,
  ]),
  "rm odd*",
  "ln -sfn src link",
  "rm -r test; echo file > test",
  "mv test tests; ln -s tests test",
  "rm -r empty",
  "echo in > empty/inner/file",
  "mkdir -p new/empty; echo new > new/file; echo new >> .gitignore",
  "chmod 555 test",
  ": > .gitignore; rm src/.gitignore",
  "git add -A -f; git commit -qm attempt",
  "git rm -rq --cached .",
  "git gc -q --prune=now",
];

function everything(folder, found = {}, prefix = "") {
  for (const name of readdirSync(folder, "buffer")) {
    const [file, path] = [
      Buffer.concat([Buffer.from(folder), Buffer.from("/"), name]),
      prefix + name.toString("latin1"),
    ];
    if (path === ".git") continue;
    const stat = lstatSync(file);
    const content = stat.isFile()
      ? readFileSync(file, "latin1")
      : stat.isSymbolicLink() && readlinkSync(file);
    found[path] = [stat.mode.toString(8), content];
    if (stat.isDirectory()) everything(file, found, `${path}/`);
  }
  return found;
}

function arrange(box, kinds) {
  const sh = (script) =>
    execFileSync("sh", ["-c", `${script}\ntrue`], { cwd: box.project, env: box.env, stdio: "ignore" });
  sh("chmod -R u+rwx .");
  for (const name of readdirSync(box.project, "buffer")) {
    rmSync(Buffer.concat([Buffer.from(join(box.project, "/")), name]), { recursive: true });
  }
  sh(BASE);
  commitAll(box);
  for (const kind of kinds) sh(kind);
}

sideBySide("taking back", () => {
  scenario("restores every byte and mode, ignored files included", {}, async (box) => {
    const pi = await startPi(box);
    const deeds = fc.array(fc.constantFrom(...DEEDS), { minLength: 2, maxLength: 8, size: "max" });
    const holds = async (kinds, byRound, byCheck) => {
      arrange(box, kinds);
      const before = everything(box.project);
      box.write({ "../check.sh": `test $LOOP_ROUND = 0 && exit\n${byCheck.join("\n")}\nexit 1` });
      box.model.script = rounds({ act: () => bash(`echo 2 > score\n${byRound.join("\n")}`) });
      await pi.ask("new_session");
      pi.notices.length = 0;
      await pi.type(`/loop Work --keep-best --protect test --check "sh ../check.sh" --max 1`);
      assert.match(
        await until(() => pi.notices.find((text) => /loop is off|mended|--protect \w+ \w+ no/.test(text))),
        /--max limit/,
      );
      assert.deepEqual(everything(box.project), before);
      assert.equal(rows(box)[0].fate, "back");
    };
    const property = fc.asyncProperty(
      fc.subarray(REPOSITORIES),
      deeds,
      fc.subarray(DEEDS, { maxLength: 2 }),
      holds,
    );
    await fc.assert(property, {
      seed: Number(process.env.SEED ?? 1),
      numRuns: Number(process.env.RUNS ?? 25),
      endOnFailure: true,
      includeErrorInReport: true,
    });
  });
});
