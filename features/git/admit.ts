// Refuses --checkpoint, --keep-best and --protect where they could not hold.
import { join } from "node:path";
import * as Ai from "@earendil-works/pi-ai";
import * as Pi from "@earendil-works/pi-coding-agent";
import { clip, LINE, Loop, type Options, realPath, Refusal } from "../../index.ts";
import { isIgnoredFolder, piFiles } from "../changes/project.ts";
import { type Given, hasGuards, takesCheckpoints } from "../options/table.ts";
import { isRunning, otherLoops } from "../remote/addresses.ts";
import { isInside, lstatOf, workingTreeOf } from "../util/files.ts";
import { fieldsOf, fromBytes, runGit } from "../util/git.ts";
import { splitWords } from "../util/text.ts";
import { UNCOVERED } from "./entries.ts";
import { whyUncovered } from "./ignored.ts";
import { Repository } from "./repository.ts";

export async function checkGitOptions({ ctx, display }: Loop, options: Options, given: Given): Promise<void> {
  const rival = rivalLoop(ctx, options.prepare ? {} : options);
  if (rival) throw new Refusal(rival);
  if (!takesCheckpoints(options)) return;
  const repository = await Repository.open(ctx).catch((error: unknown) => {
    throw new Refusal(
      `--checkpoint, --keep-best and --protect need a git repository. ${Ai.formatThrownValue(error)}`,
    );
  });
  if (await isIgnoredFolder(ctx)) {
    const cause = `The repository at ${repository.root} ignores this folder, so no round here can be saved or taken back.`;
    if (hasGuards(options))
      throw new Refusal(`${cause} Run git init here, or leave out --keep-best and --protect.`);
    display.warn(cause);
  }
  if (given.protect && !options.prepare)
    await checkProtectedPaths(repository, splitWords(options.protect ?? ""));
}

/**
 * Why a loop with these options cannot run here, if there is another loop in the working tree and one of the two
 * undoes work. Of two that have begun at once, the later gives way. A loop of the lone file never gives way, as it
 * looks for no other.
 */
export function rivalLoop(ctx: Pi.ExtensionContext, options: Options, since = Infinity): string | undefined {
  const holds = (outer: string, inner: string): boolean =>
    isInside(outer, workingTreeOf(realPath(inner)) ?? inner);
  const rival = otherLoops(ctx).find((other) => {
    const collides =
      (hasGuards(options) && holds(other.cwd, ctx.cwd)) || (other.guarded && holds(ctx.cwd, other.cwd));
    return collides && (other.lone || other.owner.since < since) && isRunning(other);
  });
  return (
    rival &&
    `Another loop runs in this working tree (process ${rival.owner.pid}). With --keep-best or --protect, one would undo the other's work. Stop it, or give each loop a tree of its own: git worktree add ../other`
  );
}

/** Refuses a pathspec that matches nothing, or something that could not be put back. */
async function checkProtectedPaths({ ctx, root }: Repository, pathspecs: string[]): Promise<void> {
  const list = async (how: string, specs: string[]): Promise<string[]> =>
    fieldsOf(
      await runGit(["ls-files", how, "--full-name", "--exclude-standard", "--", ...specs], ctx).catch(
        () => "",
      ),
    );
  for (const pathspec of pathspecs) {
    if ((await list("-zco", [pathspec])).length > 0) continue;
    throw new Refusal(`--protect ${clip(pathspec, LINE)} matches no file that git sees in ${ctx.cwd}.`);
  }
  const [tracked, isPrivate] = [new Set(await list("-zc", pathspecs)), piFiles(root, ctx)];
  for (const path of await list("-zco", pathspecs)) {
    const file = join(root, fromBytes(path));
    const stat = lstatOf(file);
    const found =
      typeof stat === "object" &&
      (stat.isDirectory() ? UNCOVERED.repository : whyUncovered(file, stat, () => tracked.has(path)));
    const gap = isPrivate(path) ? UNCOVERED.private : stat === "unreadable" ? UNCOVERED.unreadable : found;
    if (gap)
      throw new Refusal(
        `--protect cannot guard ${fromBytes(path)}: ${gap}. A pathspec like :!PATH leaves a path out.`,
      );
  }
}
