// Which files define the check: its scripts, its tools' manifests and configuration, and the tests with their data.
import { posix, resolve } from "node:path";
import { realPath } from "../../index.ts";
import { Project } from "../changes/project.ts";
import { relativePath } from "../util/files.ts";
import { traceCheck } from "./scripts.ts";

/** A new test cannot weaken an old one, but a new file of the set-up can. */
export type Kind = "test" | "setup";

const NODE_TOOLS = /^(?:npm|npx|yarn|pnpm|bunx?|--run|jest|vitest|mocha|turbo|nx|lerna)$/;
const PYTHON_TOOLS = /^(?:pytest|unittest|tox|nox|uv|poetry|hatch|mypy|ruff|flake8)$/;

/**
 * Of the rows that match a path from the root, the first gives its kind. A row with `tools` counts only if the check
 * names one of them. A file that is wrongly here costs a run of the check.
 */
const TABLE: { kind: Kind | undefined; paths: RegExp; tools?: RegExp }[] = [
  // Installed packages and caches.
  { kind: undefined, paths: /(?:^|\/)(?:node_modules|site-packages|__pycache__)\/|\.pyc$/ },

  {
    kind: "setup",
    tools: NODE_TOOLS,
    paths: named(String.raw`package\.json|\.npmrc|\.yarnrc.*|bunfig\.toml|\.?pnpmfile\.cjs`),
  },
  {
    kind: "setup",
    tools: NODE_TOOLS,
    paths: named(String.raw`(?:turbo|nx|lerna|project)\.json|pnpm-workspace\.yaml`),
  },
  { kind: "setup", tools: /^jest$/, paths: named(String.raw`babel\.config\..*|\.babelrc.*`) },
  { kind: "setup", tools: /^vitest$/, paths: named(String.raw`vite\.config\..*`) },
  { kind: "setup", tools: /^(?:tsc|vue-tsc)$/, paths: named(String.raw`tsconfig.*\.json`) },
  { kind: "setup", tools: /^deno$/, paths: named(String.raw`deno\.jsonc?`) },
  { kind: "setup", tools: /^g?make$/, paths: named(String.raw`(?:gnu)?makefile|.*\.mk`) },
  {
    kind: "setup",
    tools: /^(?:just|task|rake)$/,
    paths: named(String.raw`\.?justfile|taskfile\.ya?ml|rakefile`),
  },
  {
    kind: "setup",
    tools: PYTHON_TOOLS,
    paths: named(String.raw`pyproject\.toml|setup\.cfg|(?:tox|\.?pytest)\.ini`),
  },
  { kind: "setup", tools: PYTHON_TOOLS, paths: named(String.raw`(?:conftest|noxfile|sitecustomize)\.py`) },
  {
    kind: "setup",
    tools: /^(?:mvnw?|gradlew?)$/,
    paths: named(String.raw`pom\.xml|(?:build|settings)\.gradle(?:\.kts)?`),
  },
  { kind: "setup", tools: /^(?:cmake|ctest|meson)$/, paths: named(String.raw`CMakeLists\.txt|meson\.build`) },
  { kind: "setup", tools: /^cargo$/, paths: /(?:^|\/)\.cargo\/config(?:\.toml)?$/ },
  {
    kind: "setup",
    tools: /^(?:dotnet|mix|composer|swift)$/,
    paths: named(String.raw`.*\.[cf]sproj|mix\.exs|composer\.json|Package\.swift`),
  },
  { kind: "setup", paths: named(String.raw`(?:setup[._-]?tests?|tests?[._-]?setup|global[._-]?setup)\.\w+`) },
  { kind: "setup", paths: inFolder("mocks") },

  // Expected output and other data, of any type.
  { kind: "test", paths: inFolder("fixtures?|goldens?|expected|snapshots|testdata") },
  // A list gets ticked, and a log is written by the check itself.
  { kind: undefined, paths: /\.(?:md|markdown|log)$/i },
  { kind: "test", paths: inFolder("tests?|specs?|e2e") },
  {
    kind: "test",
    paths: /(?:^|\/)tests?[_.-][^/]*$|[._-](?:test|spec)s?\.\w+$|[a-z]Tests?\.\w+$|\.(?:snap|golden)$/,
  },
];

/** Besides, a tool `x` may read `x.config.js`, `x.setup.js`, `.xrc`, `x.json`, `.xignore` and their like. */
const CONFIGURATION =
  /^\.?([\w-]+?)(?:[.-](?:config|setup|workspace)\.\w+|rc(?:\.\w+)?|(?<!git)ignore|(?:config)?\.(?:ini|toml|jsonc?|ya?ml|xml(?:\.dist)?))$|^\.(rspec)$/;

function named(pattern: string): RegExp {
  return new RegExp(`(?:^|/)(?=[^/]*$)(?:${pattern})$`, "i");
}

function inFolder(pattern: string): RegExp {
  return new RegExp(`(?:^|/)_{0,2}(?:${pattern})_{0,2}/`);
}

/** What defines one check in one project. Paths are from the loop's folder. */
export class Definition {
  readonly projectFiles: string[];
  readonly scripts: string[];
  /** The command, and all that it runs through. */
  readonly text: string;
  private readonly project: Pick<Project, "cwd" | "fromRoot">;
  private readonly tools: Set<string>;
  private readonly rows: typeof TABLE;

  constructor(command: string, project: Pick<Project, "cwd" | "fromRoot">, files: string[]) {
    const { scripts, text } = traceCheck(command, project.cwd, files);
    // "data" in data.json is no tool. A tool such as golangci-lint has only part of its name in its files.
    const names = text.split(/[^\w.:-]+/).map((word) => word.replace(/\.(?:exe|cmd|bat|[cm]?js)$/, ""));
    const words = names.flatMap((word) => [word, word.replace(/-(?:lint|cli\d?)$/, "")]);
    this.project = project;
    this.projectFiles = files;
    // A script may be a link, and the file behind it is then what the model could change.
    const behind = (path: string): string => relativePath(project.cwd, realPath(resolve(project.cwd, path)));
    this.scripts = [...new Set(scripts.flatMap(({ path }) => [path, behind(path)]))];
    this.text = text;
    this.tools = new Set(words);
    this.rows = TABLE.filter(({ tools }) => command && (!tools || words.some((word) => tools.test(word))));
  }

  kindOf(path: string): Kind | undefined {
    const fromRoot = this.project.fromRoot(path);
    const row = this.rows.find(({ paths }) => paths.test(fromRoot));
    if (this.scripts.includes(path)) return row?.kind ?? "setup";
    if (row && !row.kind) return undefined;
    const [, tool, other] = CONFIGURATION.exec(posix.basename(path)) ?? [];
    return row?.kind ?? (this.tools.has(tool ?? other ?? "\0") ? "setup" : undefined);
  }

  files(): string[] {
    return [...new Set([...this.scripts, ...this.projectFiles.filter((path) => this.kindOf(path))])];
  }
}
