// What `git add` would make of a file's bytes: its filters, line ends and mode.
import * as fs from "node:fs";
import { join, posix } from "node:path";
import { lstatOf } from "../../util/files.ts";
import { records, toBytes } from "../../util/git.ts";
import {
  type Change,
  type Entries,
  type Entry,
  fileMode,
  foldersAbove,
  isLink,
  parentOf,
} from "../entries.ts";
import { makeBelow, Repository } from "../repository.ts";

/** Returns the entry that `git add` would store for a version of a path. `held` is the version that the index has. */
type Clean = (path: string, entry?: Entry, held?: Entry) => Promise<Entry | undefined>;

/** Prepares a `Clean` for these changes. Git is asked only about the files that a filter or a conversion may change. */
export async function cleaner(repository: Repository, changes: Change[], start: Entries): Promise<Clean> {
  const paths = [...new Set(changes.map(({ path }) => path))];
  const all = [...changes.flatMap(({ from, to }) => [from, to]), ...paths.map((path) => start.get(path))];
  const versions = new Map(all.filter((entry) => entry !== undefined).map((entry) => [entry.id, entry]));
  const withCr = new Set<string>();
  for await (const [{ id }, content] of repository.contents([...versions.values()])) {
    if (content.includes("\r")) withCr.add(id);
  }
  const filtered = await filteredAmong(repository, paths);
  const trustsModes = await repository.isSet("core.fileMode", true);
  const known = new Map<string, string>();

  const cleanId = async (path: string, entry: Entry, held?: Entry): Promise<string> => {
    if (!filtered.has(path) && !withCr.has(entry.id)) return entry.id;
    // Git converts no line ends of its own accord where the index has CRLF.
    const indexed =
      held && !isLink(held) && (withCr.has(held.id) || filtered.has(path)) && withCr.has(entry.id)
        ? held
        : undefined;
    const key = `${entry.id} ${indexed?.id} ${path}`;
    const id =
      known.get(key) ??
      (await (indexed ? addOver(repository, path, entry, indexed) : repository.filtered(path, entry)));
    known.set(key, id);
    return id;
  };
  return async (path, entry, held) => {
    if (!entry || isLink(entry)) return entry;
    const usual = held && !isLink(held) ? held.mode : fileMode("100644");
    return { id: await cleanId(path, entry, held), mode: trustsModes ? entry.mode : usual };
  };
}

async function filteredAmong(repository: Repository, paths: string[]): Promise<Set<string>> {
  const asking = ["check-attr", "-z", "--stdin", "filter", "ident", "working-tree-encoding"];
  const attributes = await repository.run(asking, { input: records(paths) });
  const rows = [...attributes.matchAll(/([^\0]+)\0[^\0]+\0([^\0]*)\0/g)];
  return new Set(rows.flatMap(([, path = "", value]) => (value === "unspecified" ? [] : path)));
}

/**
 * The blob that `git add` makes of a file. `hash-object` would not look at the index, so the file is really added, in
 * a scratch tree that has the same attributes.
 */
function addOver(repository: Repository, path: string, { id }: Entry, held: Entry): Promise<string> {
  return repository.withScratch(async (scratch) => {
    const [tree, index] = [join(scratch, "tree"), join(scratch, "index")];
    const inTree = (name: string): Buffer => Buffer.from(`${toBytes(tree)}/${name}`, "latin1");
    fs.mkdirSync(scratch);
    makeBelow(scratch, `tree/${parentOf(path)}`);
    for (const folder of ["", ...foldersAbove(path)]) {
      const name = posix.join(folder, ".gitattributes");
      if (lstatOf(repository.at(name))) fs.copyFileSync(repository.at(name), inTree(name));
    }
    fs.writeFileSync(inTree(path), await repository.bytes(["cat-file", "blob", id]));
    const call = { index, cwd: tree, env: { GIT_WORK_TREE: tree } };
    await repository.run(["update-index", "-z", "--index-info"], {
      ...call,
      input: records([`100644 ${held.id}\t${path}`]),
    });
    await repository.run(["update-index", "-z", "--stdin"], { ...call, input: records([path]) });
    return (await repository.files(undefined, index)).get(path)?.id ?? id;
  });
}
