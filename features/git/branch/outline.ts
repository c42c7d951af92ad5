// Plans the commits of a branch: which round changes which path, and to what.
import * as fs from "node:fs";
import { posix } from "node:path";
import { oneLine } from "../../../index.ts";
import { isProgress } from "../../util/files.ts";
import { fromBytes } from "../../util/git.ts";
import { SAVED_LATE, WITH_USERS_EDIT } from "../chain.ts";
import { type Change, type Entries, type Entry, isSame } from "../entries.ts";
import { ignoreRules, nestedRules } from "../ignored.ts";
import { Repository } from "../repository.ts";
import { cleaner } from "./cleaner.ts";
import type { ChainRound, History } from "./history.ts";

/** The commits of a branch. `mixed` paths hold more than the rounds' work, and `ignored` ones stay out. */
interface Outline {
  commits: ChainRound[];
  mixed: string[];
  ignored: string[];
}

/** A round's change of a path, and what the path held when a round next changed it, or at the end. */
type Edit = Change & { round: ChainRound; later?: Entry };

/**
 * Plans the commits. Each path that a round has changed ends as it is in the last snapshot, whatever happened in
 * between.
 */
export async function outline(
  repository: Repository,
  history: History,
  start: string,
  after = -1,
): Promise<Outline> {
  const [held, files] = [await repository.files(start), await repository.files(history.last)];
  const rounds = history.rounds.filter(({ at }) => at > after);
  const changes = rounds.flatMap((round) => round.changes.map((change) => ({ ...change, round })));
  const byPath = Map.groupBy(changes, ({ path }) => path);
  for (const path of byPath.keys()) if (isProgress(path) && !held.has(path)) byPath.delete(path);
  const ends = [...byPath].map(([path, [first]]) => ({
    path,
    from: first?.to ?? first?.from,
    to: files.get(path),
  }));
  const ignored = await ignoredAmong(repository, held, ends);
  for (const path of ignored) byPath.delete(path);

  const clean = await cleaner(
    repository,
    [...[...byPath.values()].flat(), ...ends.filter(({ path }) => byPath.has(path))],
    held,
  );
  const [made, mixed] = [new Map(rounds.map((round) => [round, [] as Change[]])), new Set<string>()];
  for (const [path, steps] of byPath) {
    let from = held.get(path);
    const isHeld = async (entry?: Entry): Promise<boolean> =>
      isSame(entry, from) || isSame(await clean(path, entry, from), from);
    const all = steps.map((step, i) => ({
      ...step,
      later: (steps[i + 1] ?? { from: files.get(path) }).from,
    }));
    const edits = await editsInForce(all, isHeld, history.baseAt);
    if (edits[0] && !(await isHeld(edits[0].from))) mixed.add(path);
    for (const edit of edits) {
      const shared = [SAVED_LATE, WITH_USERS_EDIT + oneLine(fromBytes(path))];
      if (!isSame(edit.to, edit.later) || shared.some((fact) => edit.round.facts.includes(fact)))
        mixed.add(path);
      const to = await clean(path, edit === edits.at(-1) ? edit.later : edit.to, from);
      if (!isSame(from, to)) made.get(edit.round)?.push({ path, from, to });
      from = to;
    }
  }
  const commits = [...made].flatMap(([round, some]) => (some.length > 0 ? { ...round, changes: some } : []));
  return { commits, mixed: [...mixed], ignored };
}

/**
 * The edits that belong on the branch: those since the user last made the path equal to `held`, by discarding or
 * committing them.
 */
async function editsInForce(
  edits: Edit[],
  isHeld: (entry?: Entry) => Promise<boolean>,
  baseAt: number,
): Promise<Edit[]> {
  for (const [i, { to, later, round }] of [...edits.entries()].toReversed()) {
    if ((!isSame(to, later) || round.at < baseAt) && (await isHeld(later))) return edits.slice(i + 1);
  }
  return edits;
}

/** The new paths that git ignores here, or would by the branch's own .gitignore files. One in the index is wanted. */
async function ignoredAmong(repository: Repository, held: Entries, ends: Change[]): Promise<string[]> {
  const tip = new Map<string, Entry | undefined>([
    ...held,
    ...ends.map(({ path, to }) => [path, to] as const),
  ]);
  const lists = [...tip].flatMap(([path, entry]) =>
    entry && posix.basename(path) === ".gitignore" ? { path, ...entry } : [],
  );
  const own: [string, string][] = [];
  for await (const [{ path }, text] of repository.contents(lists)) own.push([path, text.toString("latin1")]);
  const tracked = await repository.files();
  const news = ends.filter(({ path }) => !held.has(path) && !tracked.has(path));
  const by = (rules: string): Promise<Change[]> =>
    repository.withScratch(async (file) => {
      fs.writeFileSync(file, rules, "latin1");
      const config = ["-c", `core.ignoreCase=${await repository.isSet("core.ignoreCase", false)}`];
      return repository.matching(news, ["-ci", "-X", file, "--", ":/"], config);
    });
  const ignored = [...(await by(await ignoreRules(repository))), ...(await by(nestedRules(own).join("\n")))];
  return [...new Set(ignored.map(({ path }) => path))];
}
