// Which files define the check: its scripts, its tools' manifests and configuration, and the tests.
import { posix } from "node:path";
import { traceCheck } from "./scripts.ts";

/** What each kind of tool reads. Besides, a tool `x` may read `x.config.js`, `.xrc`, `x.json`, `.xignore` and their like. */
const MANIFESTS: [tools: RegExp, files: RegExp][] = [
  [
    /^(?:npm|npx|yarn|pnpm|bunx?|jest|vitest|mocha|turbo)$/,
    /^(?:package\.json|\.npmrc|bunfig\.toml|turbo\.json)$/,
  ],
  [/^(?:vitest)$/, /^vite\.config\./],
  [/^(?:tsc|vue-tsc)$/, /^tsconfig.*\.json$/],
  [/^deno$/, /^deno\.jsonc?$/],
  [/^g?make$/, /^(?:GNUm|[Mm])akefile$|\.mk$/],
  [/^(?:just|task|rake)$/, /^(?:\.?justfile|taskfile\.ya?ml|rakefile)$/i],
  [
    /^(?:pytest|tox|nox|uv|poetry|hatch|mypy|ruff|flake8)$/,
    /^(?:pyproject\.toml|setup\.cfg|tox\.ini|conftest\.py|noxfile\.py)$/,
  ],
  [/^(?:mvnw?|gradlew?)$/, /^(?:pom\.xml|(?:build|settings)\.gradle(?:\.kts)?)$/],
  [/^(?:cmake|ctest|meson)$/, /^(?:CMakeLists\.txt|meson\.build)$/],
  [/^(?:dotnet|mix|composer|swift)$/, /\.[cf]sproj$|^(?:mix\.exs|composer\.json|Package\.swift)$/],
];
const CONFIGURATION =
  /^\.?([\w-]+?)(?:\.config\.\w+|rc(?:\.\w+)?|(?<!git)ignore|(?:config)?\.(?:ini|toml|jsonc?|ya?ml|xml(?:\.dist)?))$|^\.(rspec)$/;
const TEST_FOLDER = /(?:^|\/)(?:tests?|specs?|__tests__|__snapshots__|testdata)\//;
const TEST_NAME = /(?:^|\/)tests?[_.-][^/]*$|[._-](?:test|spec)s?\.\w+$|[a-z]Tests?\.\w+$/;
/**
 * These are no tests even in a folder of tests: a list gets ticked, and a cache or a log is written by the check
 * itself.
 */
const NO_TEST = /\.(?:md|markdown|log|pyc)$/i;

/** Picks the files that define this check from `files`, which are all of the project's. */
export function definingFiles(command: string, cwd: string, files: string[]): string[] {
  const { scripts, text } = traceCheck(command, cwd);
  // The tools that the check names. "data" in data.json is none. A tool such as golangci-lint has only part of its
  // name in its files.
  const names = text.split(/[^\w.:-]+/).map((word) => word.replace(/\.(?:exe|cmd|bat|[cm]?js)$/, ""));
  const words = new Set(names.flatMap((word) => [word, word.replace(/-(?:lint|cli\d?)$/, "")]));
  const manifests = MANIFESTS.filter(([tools]) => [...words].some((word) => tools.test(word)));
  const defines = (path: string): boolean => {
    const name = posix.basename(path);
    const [, tool, other] = CONFIGURATION.exec(name) ?? [];
    if (words.has(tool ?? other ?? "\0") || manifests.some(([, pattern]) => pattern.test(name))) return true;
    return (TEST_FOLDER.test(path) || TEST_NAME.test(path)) && !NO_TEST.test(path);
  };
  return [...new Set([...scripts.map(({ path }) => path), ...files.filter(defines)])];
}
