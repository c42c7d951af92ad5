// The files that define the check, and which of them the model has changed.
import { hash } from "node:crypto";
import { posix, relative, resolve } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { Loop, LoopPart, messagesIn, oneLine, type State, statOf } from "../../index.ts";
import { peek } from "../files.ts";
import { LARGEST_UNTRACKED } from "../git/ignored.ts";
import { RACY_MS } from "../git/scan.ts";
import { projectFiles } from "../git/stamps.ts";
import { takenForUsers } from "../git/state.ts";
import { own } from "../own.ts";
import type { Patch } from "../rounds/state.ts";
import { listed } from "../text.ts";
import { aroundToolCalls } from "../tool-calls.ts";
import { namedLists } from "./lists.ts";
import { traceCheck } from "./scripts.ts";

/** What each kind of tool reads. Besides, a tool `x` may read `x.config.js` or `.xrc`. */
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
  [/^cargo$/, /^Cargo\.toml$/],
  [/^go$/, /^go\.(?:mod|work)$/],
  [/^(?:mvnw?|gradlew?)$/, /^(?:pom\.xml|(?:build|settings)\.gradle(?:\.kts)?)$/],
  [/^(?:cmake|ctest|meson)$/, /^(?:CMakeLists\.txt|meson\.build)$/],
  [/^(?:dotnet|mix|composer|swift)$/, /\.[cf]sproj$|^(?:mix\.exs|composer\.json|Package\.swift)$/],
];
const CONFIGURATION =
  /^\.?([\w-]+?)(?:\.config\.\w+|rc(?:\.\w+)?|\.(?:ini|toml|xml(?:\.dist)?))$|^\.(rspec)$/;
const TEST_FOLDER = /(?:^|\/)(?:tests?|specs?|__tests__|__snapshots__|testdata)\//;
const TEST_NAME = /(?:^|\/)tests?[_.-][^/]*$|[._-](?:test|spec)s?\.\w+$|[a-z]Tests?\.\w+$/;
/** A list is ticked, and a cache or a log is written by the check itself. */
const NO_TEST = /\.(?:md|markdown|log|pyc)$/i;

/** `files` are all of the project's. */
export function definingFiles(command: string, cwd: string, files: string[]): string[] {
  const { scripts, text } = traceCheck(command, cwd);
  const words = new Set(text.split(/[^\w:-]+/));
  const manifests = MANIFESTS.filter(([tools]) => [...words].some((word) => tools.test(word)));
  const defines = (path: string): boolean => {
    const name = posix.basename(path);
    const [, tool, other] = CONFIGURATION.exec(name) ?? [];
    if (words.has(tool ?? other ?? "\0") || manifests.some(([, names]) => names.test(name))) return true;
    return (TEST_FOLDER.test(path) || TEST_NAME.test(path)) && !NO_TEST.test(path);
  };
  return [...new Set([...scripts.map(({ path }) => path), ...files.filter(defines)])];
}

export function tamperDoubt(path: string, round: number): string {
  return `Round ${round} changed or deleted ${oneLine(path)}, which defines the check.`;
}

/** Owns what those files were like when they were last looked at. */
export class Definition extends LoopPart {
  private readonly seen = new Map<string, { stamp: string; content: string }>();

  /** Notes the files and lists that are there at the start. */
  async gather(state: State): Promise<Patch> {
    const { ctx } = this.loop;
    const { options, tampered } = state;
    const paths = options.check ? definingFiles(options.check, ctx.cwd, await projectFiles(ctx)) : [];
    const hashes = Object.fromEntries(paths.map((path) => [path, this.contentOf(path)]));
    const before = Object.fromEntries(
      Object.keys(tampered).map((path) => [path, state.defining[path] ?? "unknown"]),
    );
    const lists = namedLists(state, ctx.cwd).map((path) => relative(ctx.cwd, path));
    return { defining: { ...hashes, ...before }, lists, gathered: true };
  }

  /** Whatever has changed since the last look is the work of `by`. The user's version becomes the one to keep to. */
  look(by: "model" | "user"): void {
    const { store, display } = this.loop;
    const { defining, tampered: before, iteration } = store.state;
    const [accepted, tampered] = [{} as State["defining"], { ...before }];
    for (const [path, original] of Object.entries(defining)) {
      const content = this.contentOf(path);
      if (content === original) delete tampered[path];
      else if (by === "model") tampered[path] ??= iteration;
      else if (!Object.hasOwn(tampered, path)) accepted[path] = content;
    }
    if (Object.keys(accepted).length === 0 && isDeepStrictEqual(tampered, before)) return;
    store.update((state) => ({
      ...state,
      ...takenForUsers(state, Object.keys(accepted)),
      tampered,
      defining: { ...defining, ...accepted },
    }));
    store.save();
    const news = Object.keys(tampered).filter((path) => !Object.hasOwn(before, path));
    if (news.length > 0) display.warn(tamperDoubt(listed(news), iteration));
  }

  /** Empty for a file that is gone. A very new file is read again, as its times may not show a second write. */
  private contentOf(path: string): string {
    const file = resolve(this.loop.ctx.cwd, path);
    const stat = statOf(file);
    if (!stat?.isFile()) return "";
    const [stamp, known] = [`${stat.size} ${stat.mtimeMs} ${stat.ctimeMs}`, this.seen.get(path)];
    if (known?.stamp === stamp) return known.content;
    const content = hash("sha1", peek(file, "start", LARGEST_UNTRACKED)).slice(0, 12);
    if (stat.ctimeMs < Date.now() - RACY_MS) this.seen.set(path, { stamp, content });
    return content;
  }
}

export function hookDefinition(loop: Loop): void {
  const { store, driver, ctx } = loop;
  const definition = own(loop, Definition);
  const look = (by: "model" | "user") => (): void => {
    if (driver.on && store.state.options.check) definition.look(by);
  };
  aroundToolCalls(loop, { begin: look("user"), end: look("model") });
  // A change that the loop has undone is no doubt.
  loop.events.on("judged", look("user"));
  // After a crash in a tool call, what that call did has not been seen.
  let inCall =
    messagesIn(ctx.sessionManager.getBranch()).at(-1)?.role === "assistant" &&
    store.lastReply()?.stopReason === "toolUse";
  loop.events.on("shown", () => {
    if (!driver.on || !inCall) return;
    inCall = false;
    look("model")();
  });
}
