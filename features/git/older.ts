// Opens what older releases stored. "Older sessions" in index.ts has the part that the plain loop needs.
import type { Log, State } from "../../index.ts";
import type { Role } from "./chain.ts";
import { type Entries, fieldsOf, foldersAbove, fromBytes, isBlob, NEW_FOLDER } from "./entries.ts";
import { type Origin, originNow } from "./ignored.ts";
import { Repository } from "./repository.ts";

/** A record need not say whether the best version passed. The check that came with it does. */
export function foldOlderBest({ state }: Log, { check, checked, best, green }: Partial<State> = {}): void {
  if (best && check && !checked) state.green = green ?? check.passed;
}

/** A snapshot may be a bare tree, of filtered files. Git says which have changed since. `now` is a look at the files. */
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
    const content = await repository.bytes(["cat-file", "--filters", `--path=${fromBytes(path)}`, id]);
    entries.set(path, { mode, id: await repository.store(content) });
    for (const folder of foldersAbove(path)) if (!entries.has(folder)) entries.set(folder, NEW_FOLDER);
  }
  return entries;
}

/** A round may have no origin on disk. Its session is older than it, at least. */
export async function originOfOlderRound(repository: Repository): Promise<Origin> {
  const since = Date.parse(repository.ctx.sessionManager.getHeader()?.timestamp ?? "") || 0;
  return { ...(await originNow(repository, since)), ignored: undefined };
}

/** A commit may have no trailer. Only the loop's own words then count: the start of the subject, and whole lines of the facts. */
export function roleOfOlderCommit(title: string, facts: string[]): Role {
  if (title.startsWith("Round "))
    return facts.some((fact) => /^(?:To be t|T)aken back$/.test(fact)) ? "taken-back" : "round";
  if (title.endsWith("were put back")) return "put-back";
  return /^Before round \S+ \w/.test(title) ? "passing" : "files";
}

/** A chain need not say where HEAD was as it began, at this time in seconds. */
export function headOfOlderChain(repository: Repository, time: string): Promise<string> {
  return repository.commitOf("HEAD", "--first-parent", `--before=${time}`);
}
