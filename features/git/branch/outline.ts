// Plans the commits of a branch: which round changes which path, and to what.
import * as fs from "node:fs";
import { posix } from "node:path";
import { SAVED_LATE } from "../chain.ts";
import {
  type Change,
  type Entries,
  type Entry,
  fileMode,
  fromBytes,
  isLink,
  isSame,
  records,
} from "../entries.ts";
import { ignoreRules, nestedRules } from "../ignored.ts";
import { Repository } from "../repository.ts";
import type { ChainRound, History } from "./history.ts";

/** The commits of a branch. `mixed` paths hold more than the rounds' work, and `ignored` ones stay out. */
interface Outline {
  commits: ChainRound[];
  mixed: string[];
  ignored: string[];
}

/** A round's change of a path, and what the path held when a round next changed it, or at the end. */
type Edit = Change & { round: ChainRound; later?: Entry };

/** Each path that a round has changed ends as it is in the last snapshot, whatever happened in between. */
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
  if (!held.has(repository.progress)) byPath.delete(repository.progress);
  const ends = [...byPath].map(([path, [first]]) => ({
    path,
    from: first?.to ?? first?.from,
    to: files.get(path),
  }));
  const ignored = await ignoredAmong(repository, held, ends);
  for (const path of ignored) byPath.delete(path);

  const clean = await cleaner(repository, [...changes, ...ends]);
  const [made, mixed] = [new Map(rounds.map((round) => [round, [] as Change[]])), new Set<string>()];
  for (const [path, steps] of byPath) {
    let from = held.get(path);
    const isHeld = (entry?: Entry): boolean => isSame(entry, from) || isSame(clean(path, entry, from), from);
    const all = steps.map((step, i) => ({
      ...step,
      later: (steps[i + 1] ?? { from: files.get(path) }).from,
    }));
    const edits = editsInForce(all, isHeld, history.baseAt);
    if (edits[0] && !isHeld(edits[0].from)) mixed.add(path);
    for (const edit of edits) {
      if (!isSame(edit.to, edit.later) || edit.round.facts.includes(SAVED_LATE)) mixed.add(path);
      const to = clean(path, edit === edits.at(-1) ? edit.later : edit.to, from);
      if (!isSame(from, to)) made.get(edit.round)?.push({ path, from, to });
      from = to;
    }
  }
  const commits = [...made].flatMap(([round, some]) => (some.length > 0 ? { ...round, changes: some } : []));
  return { commits, mixed: [...mixed], ignored };
}

/** A path's edits count from the last time that the user made it what is `held`, by discarding or committing them. */
function editsInForce(edits: Edit[], isHeld: (entry?: Entry) => boolean, baseAt: number): Edit[] {
  const isSettled = ({ to, later, round }: Edit): boolean =>
    isHeld(later) && (!isSame(to, later) || round.at < baseAt);
  return edits.slice(edits.findLastIndex(isSettled) + 1);
}

/** What `git add` would make of a version of a path, in place of the one that is `held`. */
type Clean = (path: string, entry?: Entry, held?: Entry) => Entry | undefined;

/** Git is asked only about the versions that it may change. */
async function cleaner(repository: Repository, changes: Change[]): Promise<Clean> {
  const versions = new Map<string, Entry & { path: string }>();
  for (const { path, from, to } of changes)
    for (const entry of [from, to])
      if (entry && !isLink(entry)) versions.set(entry.id + path, { path, ...entry });
  const asking = ["check-attr", "-z", "--stdin", "filter", "ident", "working-tree-encoding"];
  const attributes = await repository.run(asking, { input: records(changes.map(({ path }) => path)) });
  const rows = [...attributes.matchAll(/([^\0]+)\0[^\0]+\0([^\0]*)\0/g)];
  const filtered = new Set(rows.flatMap(([, path, value]) => (value === "unspecified" ? [] : path)));
  const ids = new Map<string, string>();
  for await (const [{ id, path }, input] of repository.contents([...versions.values()])) {
    const hashing = ["hash-object", "-w", `--path=${fromBytes(path)}`, "--stdin"];
    if (filtered.has(path) || input.includes("\r"))
      ids.set(id + path, await repository.line(hashing, { input }));
  }
  const trustsModes = await repository.isSet("core.fileMode", true);
  return (path, entry, held) => {
    if (!entry || isLink(entry)) return entry;
    const usual = held && !isLink(held) ? held.mode : fileMode("100644");
    return { id: ids.get(entry.id + path) ?? entry.id, mode: trustsModes ? entry.mode : usual };
  };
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
    repository.withScratch((file) => {
      fs.writeFileSync(file, rules, "latin1");
      return repository.matching(news, ["-ci", "-X", file, "--", ":/"]);
    });
  const ignored = [...(await by(await ignoreRules(repository))), ...(await by(nestedRules(own).join("\n")))];
  return [...new Set(ignored.map(({ path }) => path))];
}
