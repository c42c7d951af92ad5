// Opens what older releases stored. "Older sessions" in index.ts has the part that the plain loop needs.
import type { Log, State } from "../../index.ts";
import { fieldsOf } from "../util/git.ts";
import type { Role } from "./chain.ts";
import { type Entries, foldersAbove, isBlob, NEW_FOLDER } from "./entries.ts";
import { type Origin, originNow } from "./ignored.ts";
import { Repository } from "./repository.ts";

/** Older records do not say whether the best version passed, so that is taken from the check that was stored with it. */
export function foldOlderBest({ state }: Log, { check, checked, best, green }: Partial<State> = {}): void {
  if (best && check && !checked) state.green = green ?? check.passed;
}

/**
 * Older releases stored a snapshot as a bare git tree, of filtered files. This makes a full snapshot of it from `now`,
 * the present files, and git's list of those that have changed.
 */
export async function adoptBareTree(
  repository: Repository,
  tree: string,
  files: Entries,
  now: Entries,
): Promise<Entries> {
  const changed = await repository.withScratch(async (index) => {
    await repository.run(["read-tree", tree], { index });
    await repository.run(["update-index", "-q", "--refresh"], { index });
    return new Set(fieldsOf(await repository.run(["diff-files", "-z", "--name-only"], { index })));
  });
  const entries = new Map(
    [...now].filter(([path, entry]) => !isBlob(entry) || (files.has(path) && !changed.has(path))),
  );
  for (const [path, { mode, id }] of files) {
    if (!changed.has(path)) continue;
    entries.set(path, { mode, id: await repository.smudged(path, id) });
    for (const folder of foldersAbove(path)) if (!entries.has(folder)) entries.set(folder, NEW_FOLDER);
  }
  return entries;
}

/** Older releases stored no origin for a round. This makes one up, with the session's start as the round's. */
export async function originOfOlderRound(repository: Repository): Promise<Origin> {
  const since = Date.parse(repository.ctx.sessionManager.getHeader()?.timestamp ?? "") || 0;
  return { ...(await originNow(repository, since)), ignored: undefined };
}

/**
 * Older commits have no trailer with their role. It is then read from the loop's own words only: the start of the
 * subject, and whole lines of the facts.
 */
export function roleOfOlderCommit(title: string, facts: string[]): Role {
  if (title.startsWith("Round "))
    return facts.some((fact) => /^(?:To be t|T)aken back$/.test(fact)) ? "taken-back" : "round";
  if (title.endsWith("were put back")) return "put-back";
  return /^Before round \S+ \w/.test(title) ? "passing" : "files";
}

/** Older chains do not say where HEAD was as they began, so this finds where it was at that time, in seconds. */
export function headOfOlderChain(repository: Repository, time: string): Promise<string> {
  return repository.commitOf("HEAD", "--first-parent", `--before=${time}`);
}
