import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import { copyPackage, SOURCES } from "../harness/copies.js";
import { PI, ROOT } from "../harness/sandbox.js";
import {
  assert,
  commitAll,
  launch,
  print,
  rounds,
  scenario,
  sideBySide,
  until,
} from "../harness/scenario.js";
import { freePort, heavy } from "../harness/wait.js";

/** Installing must need nothing from a registry. */
const run = (box, command, args, cwd = box.project) =>
  promisify(execFile)(command, args, { cwd, env: { ...box.env, npm_config_offline: "true" } });

async function assertLoops(box, ...args) {
  const { code, stderr } = await print(box, ...args, "/loop Work --max 2");
  assert.deepEqual([code, box.requests.length], [0, 4], stderr);
  assert.doesNotMatch(stderr, /warning/i);
}

sideBySide("installing, outside the checkout", () => {
  const options = { load: [], script: rounds() };

  scenario("pi -e .", options, async (box) => {
    copyPackage(box.project);
    await assertLoops(box, "-e", ".");
  });

  scenario("a copy of the folder among the extensions", options, async (box) => {
    copyPackage(join(box.home, "extensions/pi-loop"));
    await assertLoops(box);
  });

  scenario("pi install from git", options, async (box) => {
    const repository = join(box.root, "served/owner/pi-loop");
    copyPackage(repository);
    commitAll({ ...box, project: repository });
    const port = await freePort();
    const url = `git://127.0.0.1:${port}/owner/pi-loop`;
    const serve = [
      "daemon",
      "--export-all",
      "--listen=127.0.0.1",
      `--port=${port}`,
      `--base-path=${box.root}/served`,
    ];
    launch(box, serve, { command: "git" });
    await until(() => run(box, "git", ["ls-remote", url]).catch(() => false));
    await heavy(() => run(box, PI, ["install", `git:${url}`]));
    await assertLoops(box);
  });

  scenario("pi install of the npm pack tarball", options, async (box) => {
    await heavy(async () => {
      const { stdout } = await run(box, "npm", ["pack", "--json", "--pack-destination", box.root], ROOT);
      const [{ filename, files }] = JSON.parse(stdout);
      assert.deepEqual(
        new Set(files.map(({ path }) => path).filter((path) => !/^(?:docs|README)/.test(path))),
        new Set(["CHANGELOG.md", "LICENSE", ...SOURCES, "package.json"]),
      );
      await run(box, PI, ["install", `npm:pi-loop@file:${join(box.root, filename)}`]);
    });
    await assertLoops(box);
  });
});
