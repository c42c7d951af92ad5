// Names what a round has done that no checkpoint can undo.
import { posix } from "node:path";
import { lstatOf, REBUILT } from "../util/files.ts";
import { fromBytes } from "../util/git.ts";
import { listed } from "../util/text.ts";
import { type Change, isFolder, type Snapshot } from "./entries.ts";
import { identityOf, ignoredNow, movedIgnored } from "./ignored.ts";
import { Snapshots } from "./snapshots.ts";

/** Records who has deleted the ignored files that have gone since the last snapshot. */
export async function noteDeletions(snapshots: Snapshots, author: "round" | "user"): Promise<void> {
  const { ignored = [], within = [], deletedBy = {} } = await snapshots.originOf();
  const gone = [...ignored, ...within].filter(
    ([path]) => !Object.hasOwn(deletedBy, path) && !lstatOf(snapshots.repository.at(path)),
  );
  if (gone.length === 0) return;
  await snapshots.amendOrigin({
    deletedBy: { ...deletedBy, ...Object.fromEntries(gone.map(([path]) => [path, author])) },
  });
}

/** The ignored files that the model has deleted since the round began. One that it has only moved keeps its inode and time. */
export async function lostFiles(snapshots: Snapshots, end: Snapshot): Promise<string[]> {
  const { repository } = snapshots;
  const origin = await snapshots.originOf();
  const gone = [...(origin.ignored ?? []), ...(origin.within ?? [])].filter(
    ([path]) =>
      !lstatOf(repository.at(path)) &&
      !REBUILT.test(posix.basename(path)) &&
      origin.deletedBy?.[path] === "round",
  );
  if (gone.length === 0) return [];
  const now = await ignoredNow(repository, origin.rules);
  const foreign = [...end.entries].flatMap(([path, { gap }]) => (gap ? [identityOf(repository, path)] : []));
  const kept = new Set(
    [...now.ignored, ...now.within, ...foreign].map(([, inode, time]) => `${inode} ${time}`),
  );
  const lost = gone.flatMap(([path, inode, time]) => (kept.has(`${inode} ${time}`) ? [] : path));
  return lost.filter(
    (path) => !lost.some((folder) => folder !== path && folder.endsWith("/") && path.startsWith(folder)),
  );
}

/** Describes what a take-back cannot undo: ignored files in a folder that was moved, and a switch to another branch. */
export async function otherTraces(
  snapshots: Snapshots,
  changes: Change[],
  round: string,
): Promise<Record<string, string>> {
  const { repository } = snapshots;
  const origin = await snapshots.originOf();
  const traces: Record<string, string> = {};
  const moved = listed(movedIgnored(repository, origin).map(fromBytes));
  for (const { path, from, to } of moved ? changes : []) {
    if (!from && isFolder(to) && lstatOf(repository.at(path))) {
      traces[`${path}/`] = `it holds ignored files, and these are missing: ${moved}`;
    }
  }
  const branch = await repository.line(["branch", "--show-current"]);
  const [now, before = ""] = [branch, origin.branch ?? branch].map((name) => name || "a detached HEAD");
  if (now !== before)
    traces[`the switch to ${now}`] = `${round} left the checkout there, and began on ${fromBytes(before)}`;
  return traces;
}
