// A throw-away project and Pi configuration, wired to a scripted model.
import {
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  realpathSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { startModel } from "./model.js";

export const ROOT = join(import.meta.dirname, "../..");
export const PI = join(ROOT, "node_modules/@earendil-works/pi-coding-agent/dist/bundle/cli.js");
/** Set EXTENSION to run the end-to-end tests on another copy of the package, and see them fail. */
export const EXTENSION = process.env.EXTENSION ?? ROOT;

/** A name as people have them, which a shell would split and git quotes. */
export const PROJECT = "Zoë's project";

/** Every reply of a priced model costs 10 cents: 10 tokens at $10,000 a million. */
const PRICE = { input: 0, output: 10_000, cacheRead: 0, cacheWrite: 0 };

/** Without these, Node on Windows finds no temporary folder and opens no socket. */
function windowsVariables(home) {
  const { SystemRoot, TEMP, PATHEXT, NODE_OPTIONS } = process.env;
  return process.platform === "win32" ? { SystemRoot, TEMP, PATHEXT, NODE_OPTIONS, USERPROFILE: home } : {};
}

function writeFiles(directory, files) {
  for (const [name, content] of Object.entries(files)) {
    const path = join(directory, name);
    mkdirSync(dirname(path), { recursive: true });
    writeFileSync(path, content, { mode: content.startsWith("#!") ? 0o755 : 0o644 });
  }
}

export async function createSandbox(script, options = {}) {
  const {
    settings,
    files = {},
    extensions = {},
    contextWindow = 128_000,
    load = ["-e", EXTENSION],
  } = options;
  const root = realpathSync(mkdtempSync(join(tmpdir(), "pi-loop-")));
  const [home, project] = [join(root, "agent"), join(root, PROJECT)];
  const model = await startModel(script, options);
  const models = (options.models ?? ["worker", "judge", "strong", "free"]).map((id) => ({
    id,
    contextWindow,
    input: ["text", "image"],
    reasoning: options.reasoning,
    compat: options.compat,
    ...(id === "free" ? {} : { cost: PRICE }),
    ...options.modelFields,
  }));
  const provider = { api: model.api, baseUrl: model.url, apiKey: "none", models };
  mkdirSync(join(project, options.subfolder ?? ""), { recursive: true });
  writeFiles(project, files);
  writeFiles(home, {
    // Node can then load the tests' own extensions, which spares Pi a second of transpiling.
    "package.json": JSON.stringify({ type: "module" }),
    "models.json": JSON.stringify({ providers: { scripted: provider } }),
    "settings.json": JSON.stringify({
      defaultProvider: "scripted",
      defaultModel: models[0].id,
      quietStartup: true,
      // A reply may be held for as long as a second Pi waits for a free core.
      httpIdleTimeoutMs: 3_600_000,
      ...settings,
    }),
  });
  writeFiles(join(home, "extensions"), extensions);

  const sessionFiles = () =>
    readdirSync(home, { recursive: true })
      .filter((name) => name.endsWith(".jsonl"))
      .map((name) => join(home, name))
      .toSorted();
  const cleanups = [];
  const box = {
    root,
    home,
    project,
    /** The folder that Pi starts in, if that is not the project's own. */
    cwd: options.subfolder ? join(project, options.subfolder) : undefined,
    model,
    load,
    cleanups,
    requests: model.requests,
    // An allow-list, so that no real key reaches Pi.
    env: {
      PATH: process.env.PATH,
      HOME: root,
      LANG: "C.UTF-8",
      TMPDIR: tmpdir(),
      PI_CODING_AGENT_DIR: home,
      PI_OFFLINE: "1",
      PI_SKIP_VERSION_CHECK: "1",
      ...windowsVariables(root),
    },
    write: (more) => writeFiles(box.project, more),
    /** The text of a project file, if it is there. */
    peek: (name) => existsSync(join(box.project, name)) && readFileSync(join(box.project, name), "utf8"),
    sessionFiles,
    entries: (file = sessionFiles().at(-1)) =>
      readFileSync(file, "utf8")
        .split("\n")
        .flatMap((line) => {
          try {
            return [JSON.parse(line)];
          } catch {
            return [];
          }
        }),
    /** The data of the stored entries of one custom type. */
    custom(type, file) {
      return this.entries(file).flatMap((entry) => (entry.customType === type ? [entry.data] : []));
    },
    /** The stored state: every state entry, laid over the ones before it. */
    state(file) {
      return Object.assign({}, ...this.custom("pi-loop-state", file));
    },
    async close() {
      for (const cleanup of cleanups.toReversed()) await cleanup();
      model.close();
      rmSync(root, { recursive: true, force: true, maxRetries: 3 });
    },
  };
  return box;
}
