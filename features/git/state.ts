// What is stored of checkpoints and take-backs.
import { Type } from "typebox";
import {
  Count,
  defined,
  field,
  type Fields,
  Flag,
  orNull,
  type State,
  type StateOf,
  Text,
} from "../../index.ts";
import type { Progress } from "../rounds/progress.ts";
import type { Findings, Patch } from "../rounds/state.ts";
import { listed } from "../util/text.ts";

/** The most paths that a list in the state remembers. */
export const REMEMBERED_PATHS = 50;

/** The names of a round's snapshots. Its latest is `last` while it runs, and `end` once its run is over. */
const RoundSnapshots = Type.Object({ start: Text, end: Type.Optional(Text), last: Type.Optional(Text) });

export const GIT_FIELDS = {
  tree: field(orNull(RoundSnapshots), "round"),
  /** Each file that an edit tool has written since the latest snapshot, as the tool left it. Null while the call runs. */
  edits: field(Type.Record(Text, orNull(Type.Object({ mode: Count, id: Text }))), "round"),
  /** Each path in which an edit of the user's overlaps the round's, and a commit that holds the user's version. */
  overlaps: field(Type.Record(Text, Text), "round"),
  /** Under --protect, the snapshot from before the tool calls that answer a message, until their changes are undone. */
  beforeAnswer: field(Text, "start"),
  /** The protected paths that were last put back after an answer, and the round in which the model is told so. */
  answerPutBack: field(orNull(Type.Object({ names: Text, round: Count })), "start"),
  ignoredAtStart: field(orNull(Text), "start"), // Git's ignore rules as the loop was turned on.
  firstCommit: field(Text, "start"), // The checkpoint that the loop began on.
  bestCommit: field(Text, "ever"), // The checkpoint that holds the best version.
  head: field(Text, "ever"), // HEAD as a round last began or ended, or "none". A move between rounds is the user's.
  unsaved: field(Count, "ever"), // The latest round whose snapshot failed, until a snapshot works again.
  uncovered: field(Type.Record(Text, Text), "start"), // Each path that checkpoints cannot cover, and why.
  lost: field(Type.Array(Text), "start"), // Ignored files that rounds have deleted.
  /** The blob of each path that was undone in the files, for as long as HEAD or the index still holds it. */
  strays: field(Type.Record(Text, Text), "ever"),
  setbacks: field(Count, "start"), // Rounds in a row that were taken back.
  hinted: field(Flag, "ever"), // The user has been told how to exempt a file from take-backs.
  lostIn: field(Count, "start"), // The round in which the model is told that a fresh checkout lacks its edits.

  // Each of these is the epoch in which a task last ran. Its result holds only within that epoch or that process.
  recoveredIn: field(Count, "start"), // The loop made sure that the chain is in this checkout.
  lookedIn: field(Count, "start"), // The files were compared with the best version.
  admittedIn: field(Count, "start"), // The loop looked for other loops in the working tree.
  begunIn: field(Count, "start"), // The coming round got its first snapshot.
  seenIn: field(Count, "start"), // The files had their latest look.
  asideIn: field(Count, "start"), // The open round's work was set aside.
};

/** What the tasks of this folder find out about a round. */
export const GIT_FINDINGS = {
  putBack: Text, // The protected paths that were put back.
  left: Text, // The changes that could not be undone.
  aside: Flag, // The round's work is out of the files while the best is measured.
  committed: Flag, // The round is in the chain.
  commit: Text, // The round's commit in the chain.
  takenBack: Flag, // The take-back is done.
  /** The files that the take-back removed or reverted, and the commit that has them. No call has named the first `unnamed`. */
  undone: Type.Object({ commit: Text, paths: Type.Array(Text), unnamed: Count }),
  intact: Flag, // The take-back found nothing that it could undo.
  strayed: Flag, // HEAD or the index still holds what was undone.
};

declare module "../../index.ts" {
  interface State extends StateOf<typeof GIT_FIELDS> {}
}
declare module "../rounds/state.ts" {
  interface Findings extends Partial<Fields<typeof GIT_FINDINGS>> {}
}

/** The change of state for when the files are no longer those that the best was measured on. */
export const REMEASURE: Patch = { remeasure: true };

export function chainOf({ owner }: State): string {
  return `refs/pi-loop/${owner.session}`;
}

/** Whether the round is to be taken back, together with what its check wrote. `/loop-off-now` leaves the files alone. */
export function goesBack({ options, found, tree, wish }: State): boolean {
  if (!options["keep-best"] || !tree || wish === "now" || found.fate === "kept") return false;
  return Boolean(found.files) || tree.start !== tree.end;
}

/** Whether the open round has snapshots, and the files are not set aside. */
export const hasSnapshots = ({ tree, open, found }: State): boolean => Boolean(tree && open && !found.aside);

/** Whether a tool call is the round's own work. Once its run has had its last snapshot, a call answers the user. */
export const isRoundAtWork = (state: State): boolean => hasSnapshots(state) && !state.tree?.end;

export function filesFound(files: { path: string; deleted: boolean }[]): Findings {
  const names = (some: typeof files): string | undefined => listed(some.map(({ path }) => path)) || undefined;
  return { files: files.length, names: names(files), deleted: names(files.filter(({ deleted }) => deleted)) };
}

export function judgeFiles(before: State, { row }: State, { undone }: Progress): Patch {
  const { options, found, setbacks, bestCommit } = before;
  const { putBack, left, undone: files } = found;
  const isBest = row?.best || row?.fate === "kept";
  return {
    // Work that stayed without being ranked is not the version that the best was measured on.
    ...(options["keep-best"] && found.files && !row?.fate ? REMEASURE : {}),
    row: row && defined({ ...row, putBack, left, undone: files }),
    bestCommit: (isBest && found.commit) || bestCommit,
    setbacks: undone ? setbacks + 1 : isBest ? 0 : setbacks,
  };
}
