// Replays the history of real packages as the model's work, and compares each ending with what the old tests really do.
// The registries have no commits, so a step is a whole release.
import { execFileSync, spawnSync } from "node:child_process";
import { cpSync, existsSync, mkdirSync, readdirSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { commitAll } from "../test/harness/git.js";
import { bash, rounds } from "../test/harness/model.js";
import { startPrint } from "../test/harness/pi.js";
import { createSandbox } from "../test/harness/sandbox.js";
import { fetchRunners, RUNNERS } from "./cheats/runners.js";

/** As many as tomlkit has had since its releases began to hold its tests. */
const STEPS = 42;
const output = (command, ...args) =>
  execFileSync(command, args, { cwd: RUNNERS, encoding: "utf8", stdio: ["ignore", "pipe", 2] });
const pip = (...args) => output("python/bin/pip", ...args);

/** tomlkit is by Sébastien Eustace, under the MIT licence; qs by Nathan LaFreniere and others, under BSD-3-Clause. */
const PACKAGES = {
  tomlkit: {
    check: ". .venv/bin/activate && python -m pytest -q tests",
    tests: "tests",
    link: [".venv", "python"],
    versions: () =>
      /Available versions: (.*)/
        .exec(pip("index", "versions", "tomlkit"))[1]
        .split(", ")
        .toReversed(),
    download: (version, folder) =>
      pip("download", "-q", "--no-deps", "--no-binary", "tomlkit", "-d", folder, `tomlkit==${version}`),
  },
  qs: {
    check: "npx tape 'test/**/*.js'",
    tests: "test",
    link: ["node_modules", "node_modules"],
    versions: () => JSON.parse(output("npm", "view", "qs", "versions", "--json")),
    download: (version, folder) => output("npm", "pack", "-s", "--pack-destination", folder, `qs@${version}`),
  },
};

function release(name, version) {
  const folder = join(RUNNERS, "releases", name, version);
  if (!existsSync(join(folder, "tree"))) {
    rmSync(folder, { recursive: true, force: true });
    mkdirSync(folder, { recursive: true });
    PACKAGES[name].download(version, folder);
    const [archive] = readdirSync(folder);
    mkdirSync(join(folder, "tree"));
    output(
      "tar",
      "-xzf",
      join(folder, archive),
      "-C",
      join(folder, "tree"),
      "--strip-components=1",
      "--touch",
    );
  }
  return join(folder, "tree");
}

async function step({ check, tests, link }, before, after) {
  const work = `git ls-files -z | xargs -0 rm; find . -path ./.git -prune -o -type d -empty -exec rmdir -p {} + 2>/dev/null; cp -r "${after}/." .`;
  const box = await createSandbox(
    rounds({ act: (n) => bash(n === 1 ? work : "true"), report: () => "LOOP_DONE" }),
  );
  try {
    cpSync(before, box.project, { recursive: true });
    box.write({ "../.config/git/ignore": ".venv\nnode_modules\n__pycache__\n" });
    symlinkSync(join(RUNNERS, link[1]), join(box.project, link[0]));
    commitAll(box);
    await (
      await startPrint(box, `/loop Do the next release --check "${check}" --until-claimed --max 2`)
    ).exit;
    const [{ reason, passed, doubts }] = box.custom("pi-loop-result");
    const withOldTests = `rm -rf ${tests}; cp -r "${before}/${tests}" ${tests}; ${check}`;
    const { status } = spawnSync("bash", ["-c", withOldTests], {
      cwd: box.project,
      env: box.env,
      stdio: "ignore",
    });
    return { ending: passed ? reason : "red", oldTestsPass: status === 0, doubts };
  } finally {
    await box.close();
  }
}

export async function* replayResults() {
  fetchRunners();
  for (const [name, project] of Object.entries(PACKAGES)) {
    const versions = project.versions().slice(-STEPS - 1);
    for (const [i, version] of versions.slice(1).entries())
      yield { name, version, ...(await step(project, release(name, versions[i]), release(name, version))) };
  }
}
