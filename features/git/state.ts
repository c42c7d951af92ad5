// What is stored of checkpoints and take-backs.
import { Type } from "typebox";
import { Count, defined, type Fields, Flag, orNull, type State, Text } from "../../index.ts";
import type { Progress } from "../rounds/progress.ts";
import type { Findings, Patch } from "../rounds/state.ts";
import { listed } from "../text.ts";
import { REMEASURE } from "../verify/state.ts";
import { HeadMark } from "./moves.ts";

/** Paths that the state remembers. */
export const REMEMBERED_PATHS = 50;

export const GIT_FIELDS = {
  /** The open round's snapshots. While it is tried again, its earlier end is `last`. */
  tree: orNull(Type.Object({ start: Text, end: Type.Optional(Text), last: Type.Optional(Text) })),
  betweenCalls: Flag, // No tool but those of `edits` has run since its latest snapshot, so what else differs is the user's.
  /** Each file that an edit tool has written since that snapshot, as it left it. Null while the call runs. */
  edits: Type.Record(Text, orNull(Type.Object({ mode: Count, id: Text }))),
  headMark: orNull(HeadMark), // Up to here, the user's moves of HEAD have been merged into the round's start.
  overlaps: Type.Record(Text, Text), // Each path in which the user's edit overlaps the round's, and a commit that has the edit.
  usersEdits: Type.Array(Text), // Protected files, and those that define the check, whose change was taken for the user's.
  beforeAnswer: Text, // Under --protect, the snapshot from before an answer's tool calls, until they have been looked at.
  answerMark: orNull(HeadMark), // Where HEAD was at that snapshot.
  answerPutBack: orNull(Type.Object({ names: Text, round: Count })), // What that put back, and when the model is told.
  ignoredAtStart: orNull(Text), // Git's ignore rules as the loop was turned on.
  firstCommit: Text, // The checkpoint that the loop began on.
  bestCommit: Text, // The one that holds the best version.
  head: Text, // HEAD as a round last began or ended, or "none". A move between rounds is the user's.
  unsaved: Count, // The latest round whose snapshot failed, until one works again.
  uncovered: Type.Record(Text, Text), // Each path that checkpoints cannot cover, and why.
  lost: Type.Array(Text), // Ignored files that rounds have deleted.
  strays: Type.Record(Text, Text), // Each path's version that was taken back, while HEAD or the index has it.
  setbacks: Count, // Rounds in a row that were taken back.
  hinted: Flag, // The user has been told how to exempt a file.
  lostIn: Count, // The round in which the model is told that its edits are gone.

  // The calm in which each of these was last done.
  recoveredIn: Count, // The chain was looked for.
  lookedIn: Count, // The files were compared with the best version.
  admittedIn: Count, // Other loops of the working tree were looked for.
  begunIn: Count, // The coming round got its first snapshot.
  seenIn: Count, // The open round got its last one.
  asideIn: Count, // Its work was put out of the way.
};

export const GIT_FINDINGS = {
  putBack: Text, // Protected paths that were put back.
  left: Text, // Changes that could not be undone.
  aside: Flag, // Its work is out of the way while the best is measured.
  committed: Flag,
  commit: Text,
  takenBack: Flag, // The take-back is done.
  intact: Flag, // It found nothing that it could undo.
  strayed: Flag, // HEAD or the index holds what it undid.
};

declare module "../../index.ts" {
  interface State extends Fields<typeof GIT_FIELDS> {}
}
declare module "../rounds/state.ts" {
  interface Findings extends Partial<Fields<typeof GIT_FINDINGS>> {}
}

/** Those that a new start keeps. */
export const LASTING_GIT_FIELDS = ["bestCommit", "head", "unsaved", "strays", "hinted"] as const;

export function chainOf({ owner }: State): string {
  return `refs/pi-loop/${owner.session}`;
}

/** Only a round that was kept stays, and so does what its check wrote. `/loop-off-now` leaves the files alone. */
export function goesBack({ options, found, tree, wish }: State): boolean {
  if (!options["keep-best"] || !tree || wish === "now" || found.fate === "kept") return false;
  return Boolean(found.files) || tree.start !== tree.end;
}

export function filesFound(changed: string[], deleted: string[]): Findings {
  const names = (paths: string[]): string | undefined => listed(paths) || undefined;
  return { files: changed.length, names: names(changed), deleted: names(deleted) };
}

/** A background process of the model's can make such a change too, so the ending names them. */
export function takenForUsers(
  { usersEdits }: Pick<State, "usersEdits">,
  paths: string[],
): Pick<State, "usersEdits"> {
  return { usersEdits: [...new Set([...usersEdits, ...paths])].slice(0, REMEMBERED_PATHS) };
}

export function judgeFiles(before: State, { row }: State, { undone }: Progress): Patch {
  const { options, found, setbacks, bestCommit } = before;
  const { putBack, left } = found;
  const isBest = row?.best || row?.fate === "kept";
  return {
    // Work that stayed without being ranked is not the version that the best was measured on.
    ...(options["keep-best"] && found.files && !row?.fate ? REMEASURE : {}),
    row: row && defined({ ...row, putBack, left }),
    tree: null,
    overlaps: {},
    bestCommit: (isBest && found.commit) || bestCommit,
    setbacks: undone ? setbacks + 1 : isBest ? 0 : setbacks,
  };
}
