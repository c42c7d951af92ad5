// A seeded property on real git and a real Pi: the tip of /loop-branch is the files that the loop left.
import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync, statSync } from "node:fs";
import { dirname, join } from "node:path";
import fc from "fast-check";
import {
  assert,
  bash,
  commitAll,
  HANG,
  paste,
  say,
  scenario,
  sideBySide,
  startPi,
  until,
} from "../harness/scenario.js";

const BASE = "mkdir src; echo a > a; echo b > b; echo c > src/c; echo '*.log' > .gitignore";
const PATHS = ["a", "b", "src/c", "new", "src/new", ".env", "x.log"];
const EDITS = [
  ...PATHS.flatMap((path) => [`mkdir -p src; echo $SERIAL >> ${path}`, `rm -f ${path}`]),
  "mv a moved",
  "chmod +x b",
  "rm -rf src; echo $SERIAL > src",
  "echo .env >> .gitignore",
  "echo new >> .gitignore",
  ": > .gitignore",
];
const BY_MODEL = [...EDITS, "git add -A; git commit -qm model", "mv ../outside-$SERIAL .", "cp -p b copy"];
const BY_USER = [
  ...EDITS,
  "echo $SERIAL > notes",
  "git add -A; git commit -qm user",
  "git commit -qm user b",
  "git stash -qu",
  "git checkout -q .; git clean -fdq",
];
const IGNORED = "git ls-files -oi --exclude-standard";
/** How a round ends, and the options of its loop. */
const ENDS = {
  kept: '--keep-best --check "true"',
  plain: "--checkpoint",
  "taken back": '--keep-best --check "test ! -f bad"',
  "failed snapshot": "--checkpoint",
  stopped: '--keep-best --check "true"',
};
const EXTRA = {
  "taken back": "touch bad",
  "failed snapshot": "for ref in .git/refs/pi-loop/*; do touch $ref.lock; done",
};

function filesIn(folder) {
  const paths = readdirSync(folder, { recursive: true }).filter((path) => !/^\.git(?:\/|$)/.test(path));
  const files = paths.map((path) => [path, statSync(join(folder, path))]).filter(([, stat]) => stat.isFile());
  return Object.fromEntries(
    files.map(([path, { mode }]) => [path, `${mode & 0o100} ${readFileSync(join(folder, path))}`]),
  );
}
const differing = (a, b) => Object.keys({ ...a, ...b }).filter((path) => a[path] !== b[path]);

async function play(box, pi, events) {
  let serial = 0;
  const sh = (script) =>
    execFileSync("sh", ["-c", `SERIAL=${++serial}\n${script}\ntrue`], {
      cwd: box.project,
      env: box.env,
      stdio: "pipe",
      encoding: "utf8",
    });
  sh(`rm -rf * .git* .env ../tip; ${BASE}`);
  const git = commitAll(box);
  await pi.ask("new_session");
  const [lastBy, byRounds] = [{}, new Set()];
  let unsaved = false;
  for (const { deeds, end } of events) {
    // What git ignores as a round begins is in none of its snapshots.
    const [before, ignored] = [filesIn(box.project), sh(`git check-ignore ${PATHS.join(" ")}`).split("\n")];
    if (end) {
      box.write({ [`../outside-${++serial}`]: "from outside" });
      const work = bash(`SERIAL=${serial}\n${deeds.join("\n")}\n${EXTRA[end] ?? ""}`);
      box.model.script = ({ afterTool }) => (!afterTool ? work : end === "stopped" ? HANG : say("Did it."));
      const sent = box.requests.length;
      pi.notices.length = 0;
      await pi.type(`/loop Work ${ENDS[end]} --max 1`);
      if (end === "stopped") await box.request(sent + 2).then(() => pi.type("/loop-off-now"));
      await until(() => pi.notices.some((text) => text.includes("loop is off")));
      await pi.idle();
      sh("rm -f .git/refs/pi-loop/*.lock");
      unsaved ||= end === "failed snapshot";
    } else sh(deeds.join("\n"));
    for (const path of differing(before, filesIn(box.project))) {
      lastBy[path] = end && end !== "taken back" && !ignored.includes(path) ? "round" : "other";
      if (end) byRounds.add(path);
    }
  }
  return { git, sh, lastBy, byRounds, unsaved };
}

async function holds(box, pi, events) {
  const { git, sh, lastBy, byRounds, unsaved } = await play(box, pi, events);
  const answer = await pi.command("/loop-branch night");
  assert.match(answer, /^(?:The branch night has|No kept round)/);
  const made = answer.startsWith("The branch");
  git("clone", "-q", ...(made ? ["-b", "night"] : []), ".", "../tip");
  const [files, tip] = [filesIn(box.project), filesIn(join(box.root, "tip"))];
  const named = (lead) => new RegExp(`${lead}.*: (.*)`).exec(answer)?.[1].split(", ") ?? [];
  const [ignored, left] = [sh(IGNORED).split("\n"), named("Left out")];
  for (const path of differing(files, tip).filter(
    (each) => !ignored.includes(each) && !left.includes(each),
  )) {
    assert.ok(
      !made || named("differ from the branch in").includes(path),
      `${path} differs unsaid\n${answer}`,
    );
    assert.notEqual(lastBy[path], "round", `${path} lacks a round's work\n${answer}`);
  }
  if (!made) return;
  const [, base] = /git log -p (\w+)/.exec(answer);
  const changed = (...filter) =>
    git("diff", "--no-renames", "--name-only", ...filter, base, "night")
      .split("\n")
      .filter(Boolean);
  // What the user does between a failed snapshot and the next cannot be told from the round's work.
  for (const path of changed())
    assert.ok(
      byRounds.has(path) || byRounds.has(dirname(path)) || (unsaved && named("may also hold").includes(path)),
      `${path} is not the loop's`,
    );
  const [tracked, tipIgnores] = [
    git("ls-files").split("\n"),
    sh("git -C ../tip ls-files -ci --exclude-standard").split("\n"),
  ];
  for (const path of changed("--diff-filter=A"))
    assert.ok(!tipIgnores.includes(path) || tracked.includes(path), `${path} is ignored`);
  if (/To bring the work into your branch \(|To switch/.test(answer)) {
    paste(box, "To (?:bring|switch)", answer);
    assert.deepEqual([filesIn(box.project), git("rev-parse", "HEAD")], [files, git("rev-parse", "night")]);
  }
  if (answer.includes("To undo")) paste(box, "To undo", answer);
}

/** A twin repository gets the same deeds, and `git add` of the paths that each round has changed. */
async function addsAlike(box, pi, { start, autocrlf, ignorecase, attributes, rounds }) {
  const twin = join(box.root, "twin");
  const sh = (script, cwd = box.project) =>
    execFileSync("sh", ["-c", `${script}\ntrue`], { cwd, env: box.env, stdio: "pipe", encoding: "utf8" });
  sh(`rm -rf * .git* ../twin; mkdir sub; ${start.join("; ")}`);
  const git = commitAll(box);
  sh(`printf '%s\\n' ${attributes.map((line) => `'${line}'`).join(" ")} > .gitattributes; git add .gitattributes; git commit -qm Attributes
    git config core.autocrlf ${autocrlf}; git config core.ignorecase ${ignorecase}; cp -a . ../twin`);
  await pi.ask("new_session");
  pi.notices.length = 0;
  box.model.script = ({ afterTool, round }) =>
    afterTool ? say("Did it.") : bash(rounds[round - 1].join("\n"));
  await pi.type(`/loop Work --checkpoint --max ${rounds.length}`);
  await pi.notice(/loop is off/);
  for (const deeds of rounds) {
    const before = filesIn(twin);
    sh(deeds.join("\n"), twin);
    // This file system tells cases apart, so the twin's git has to as well.
    for (const path of differing(before, filesIn(twin)))
      sh(`git -c core.ignorecase=false add -A -- ${path}`, twin);
  }
  const made = (await pi.command("/loop-branch night")).startsWith("The branch");
  assert.equal(git("ls-tree", "-r", made ? "night" : "main"), sh("git ls-tree -r $(git write-tree)", twin));
}

sideBySide("/loop-branch", () => {
  scenario("equals the files, whatever rounds and the user have done", {}, async (box) => {
    const pi = await startPi(box);
    const some = (deeds, maxLength) => fc.array(fc.constantFrom(...deeds), { minLength: 1, maxLength });
    const round = fc.record({ deeds: some(BY_MODEL, 4), end: fc.constantFrom(...Object.keys(ENDS)) });
    const event = fc.oneof(round, fc.record({ deeds: some(BY_USER, 2) }));
    const events = fc.tuple(
      fc.array(event, { maxLength: 6, size: "max" }),
      round,
      fc.array(event, { maxLength: 1 }),
    );
    await fc.assert(
      fc.asyncProperty(events, (all) => holds(box, pi, all.flat())),
      {
        seed: Number(process.env.SEED ?? 1),
        numRuns: Number(process.env.RUNS ?? 25),
        endOnFailure: true,
        includeErrorInReport: true,
      },
    );
  });

  scenario("has the trees that git add makes, under any line ends, attributes and case", {}, async (box) => {
    const pi = await startPi(box);
    const name = fc.constantFrom("a.txt", "b.dat", "sub/c.txt");
    const text = fc.constantFrom("x\\n", "x\\r\\n", "x\\r\\ny\\n", "x\\r", "\\0\\r\\n", "$Id: old $\\r\\n");
    const write = (how) =>
      fc.tuple(name, text).map(([path, content]) => `printf '${content}' ${how} ${path}`);
    const deed = fc.oneof(
      write(">"),
      write(">>"),
      fc.constantFrom("mv a.txt A.txt", "mv sub Sub; mkdir sub", "rm b.dat"),
    );
    const cases = fc.record({
      start: fc.array(write(">"), { minLength: 2, maxLength: 4 }),
      autocrlf: fc.constantFrom("false", "input", "true"),
      ignorecase: fc.boolean(),
      attributes: fc.subarray([
        "* text=auto",
        "*.txt text",
        "*.txt eol=crlf",
        "*.dat -text",
        "sub/* text=auto eol=lf",
        "*.txt ident",
      ]),
      rounds: fc.array(fc.array(deed, { minLength: 1, maxLength: 3 }), { minLength: 1, maxLength: 3 }),
    });
    await fc.assert(
      fc.asyncProperty(cases, (each) => addsAlike(box, pi, each)),
      {
        seed: Number(process.env.SEED ?? 1),
        numRuns: Number(process.env.RUNS ?? 25),
        endOnFailure: true,
        includeErrorInReport: true,
      },
    );
  });
});
