// Runs windows.test.js with the Windows build of Node, under Wine. All that only Wine needs is in this file.
import { execFileSync, spawnSync } from "node:child_process";
import { closeSync, existsSync, mkdirSync, openSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../harness/sandbox.js";

const CACHE = join(ROOT, ".wine");
const NODE = join(CACHE, "node/node.exe");
const PREFIX = join(CACHE, "prefix");
const MOST_MINUTES = 15;

/** Wine 8 fails the call that turns keep-alive on, and with it every connection of Pi's. */
const PRELOAD = `require("node:net").Socket.prototype.setKeepAlive = function () { return this; };`;

const env = { ...process.env, WINEPREFIX: PREFIX, WINEDLLOVERRIDES: "mscoree,mshtml=", WINEDEBUG: "-all" };
const isInstalled = (program) => !spawnSync(program, ["--version"], { env }).error;
const onDriveZ = (path) => `Z:${path}`;

function run(command, more) {
  const [program, ...args] = command;
  execFileSync(program, args, { env: { ...env, ...more }, stdio: ["ignore", "ignore", "inherit"] });
}

function needs(text) {
  console.error(text);
  process.exit(1);
}

function installWine() {
  if (isInstalled("wine")) return;
  if (process.getuid() !== 0 || !isInstalled("apt-get"))
    needs("This needs Wine. On Debian or Ubuntu: sudo apt-get install wine64 wine");
  run(["apt-get", "update", "-qq"]);
  run(["apt-get", "install", "-y", "-qq", "--no-install-recommends", "wine64", "wine"]);
}

function fetchNode() {
  if (existsSync(NODE)) return;
  if (!isInstalled("micromamba"))
    needs(`Install micromamba, or save the Windows build of Node 22 from https://nodejs.org as ${NODE}`);
  const target = ["-p", join(CACHE, "node"), "--platform", "win-64"];
  run(["micromamba", "create", "-q", "-y", ...target, "-c", "conda-forge", "nodejs>=22.19,<23"], {
    CONDA_OVERRIDE_WIN: "10",
  });
}

function makePrefix() {
  if (existsSync(PREFIX)) return;
  run(["wine", "wineboot", "-i"]);
  run(["wine", "winecfg", "-v", "win10"]);
}

/** Node under Wine cannot write to a Unix pipe, so the report goes through a file. */
function runTests() {
  const [preload, report] = [join(CACHE, "preload.cjs"), join(CACHE, "report.txt")];
  writeFileSync(preload, PRELOAD);
  const output = openSync(report, "w");
  const tests = onDriveZ(join(import.meta.dirname, "windows.test.js"));
  const { status } = spawnSync("wine", [NODE, "--test-reporter=spec", ...process.argv.slice(2), tests], {
    env: {
      ...env,
      NODE_OPTIONS: `--require "${onDriveZ(preload)}"`,
      EXTENSION: onDriveZ(process.env.EXTENSION ?? ROOT),
    },
    stdio: ["ignore", output, output],
    timeout: MOST_MINUTES * 60_000,
  });
  closeSync(output);
  // This ends only the processes of this prefix.
  spawnSync("wineserver", ["-k"], { env });
  console.log(readFileSync(report, "utf8"));
  return status ?? 1;
}

mkdirSync(CACHE, { recursive: true });
installWine();
fetchNode();
makePrefix();
process.exitCode = runTests();
