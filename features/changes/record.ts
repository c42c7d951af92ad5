// The one record of which files have changed, and who changed them.
//
// The loop looks at the files before and after each stretch of tool calls and each check. What differs from the look
// before gets one verdict, which the guards, the trial, idleness, the scores and the ending all go by.
import { hash } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import { attempt, LoopPart, type State } from "../../index.ts";
import type { Patch } from "../rounds/state.ts";
import { privateFile, readJson, relativePath, removeAll, writeJson } from "../util/files.ts";
import { runGit } from "../util/git.ts";
import { type LineCount, type Look, Looks } from "./look.ts";
import { HeadMoves, type Move } from "./moves.ts";
import { modelsProcesses } from "./processes.ts";
import { isIgnoredFolder, Project } from "./project.ts";
import { type Author, authorNow } from "./state.ts";

/** What the check writes, or the loop as it undoes something, is neither the user's edit nor work of the model's. */
export type Writer = Author | "loop";

/** Who has made the changes since the latest look. */
export interface Verdict {
  by: Writer; // Who has made every change that `except` does not name.
  except: Map<string, Writer>;
  moves: Move[]; // The moves of HEAD that are not known to be the model's.
  next: Patch; // Once this is stored, the time until the next look has begun.
}

/** Is told after each look which paths have changed. Without `paths`, any may have. `read` are those that were looked at by name. */
type Follower = (
  writerOf: (path: string) => Writer,
  paths?: string[],
  read?: string[],
) => Promise<void> | void;

/** For each author of a file's changes, the round of their first and of their latest. */
type Rounds = Partial<Record<Author, { first: number; latest: number }>>;

export interface FileChange {
  path: string;
  by: Author[]; // Empty if only the check has written the file.
  lines?: LineCount;
}

/** Whether a change may be the model's work. */
export const isWork = ({ by }: FileChange): boolean => by.some((author) => author !== "user");

/** What is kept in a file outside the project, from the loop's start to its ending. */
interface Saved {
  withGit: boolean;
  head: string; // HEAD at the first look.
  isLate: boolean; // Rounds had run before the first look, so it does not show the start.
  first: Look;
  latest: Look;
  authors: Map<string, Rounds>;
}

interface Opened {
  looks: Looks;
  saved: Saved;
}

export class ChangeRecord extends LoopPart {
  readonly followers: Follower[] = [];
  /** Is set by the first look or `open`, in a working tree. */
  moves?: HeadMoves;
  private readonly folder = `${privateFile(this.loop.ctx)}-record`;
  private opened?: Opened;
  /** The look with which the open round began. A restart loses it, and the round's files are then not counted. */
  private beforeRound?: Look;
  /** The record was lost, or an older release kept none, so the next look cannot tell which files have changed. */
  private isBlind = false;

  get project(): Project {
    return (this.opened ??= this.stored())?.looks.project ?? new Project(this.loop.ctx, true);
  }

  get headAtStart(): string {
    return this.opened?.saved.head ?? "";
  }

  /** Takes the first look. Where git fails, ignores the loop's folder or lists too much, it does without git. */
  async begin(isLate: boolean): Promise<void> {
    const { ctx } = this.loop;
    this.forget();
    attempt(() => fs.mkdirSync(this.folder, { recursive: true, mode: 0o700 }));
    const start = async (withGit: boolean): Promise<Opened> => {
      const looks = new Looks(new Project(ctx, withGit), this.folder);
      const hasGit = looks.project.trees.length > 0;
      if (hasGit && (await isIgnoredFolder(ctx))) throw new Error("Git ignores the loop's folder.");
      const first = await looks.first();
      const head = hasGit ? (await runGit(["rev-parse", "--revs-only", "HEAD"], ctx)).trim() : "";
      const saved = { withGit: hasGit, head, isLate, first, latest: new Map(first), authors: new Map() };
      return { looks, saved };
    };
    this.opened = await start(true).catch(() => start(false));
    this.save();
  }

  /** Says whose the changes since the latest look are. `by` is given where the check has made them. */
  async verdict(state: State, by: Writer = authorNow(state)): Promise<Verdict> {
    const { cwd } = (await this.open()).looks.project;
    // This comes before the look: a process that has ended by now has written all that it will.
    const mayRun = by !== "user" || !state.stamped;
    const unwatched = mayRun && (await modelsProcesses(this.loop.ctx)).length > 0;
    const { moves = [], isWhole, mark = null } = (await this.moves?.since(state.headMark)) ?? {};
    const except = new Map<string, Writer>(state.writing.map((path) => [path, "model"]));
    for (const move of by === "user" ? [] : moves) {
      // A commit or a reset may hold what the model has just written.
      const author = isWhole && move.kind === "checkout" ? "user" : "unknown";
      for (const file of (await this.moves?.broughtBy(move).catch(() => [])) ?? [])
        except.set(relativePath(cwd, file), author);
    }
    // Older releases stored who was at work only for a round with snapshots.
    const isSure = !this.isBlind || by !== "model" || state.tree;
    return {
      by: isSure ? by : "unknown",
      except,
      moves,
      next: { betweenCalls: true, writing: [], unwatched, headMark: mark },
    };
  }

  /** Looks at the files, and records what has changed. If a snapshot or a tool has told which may have, `only` names them. */
  async note({ by, except }: Pick<Verdict, "by" | "except">, only?: string[]): Promise<void> {
    const { looks, saved } = await this.open();
    const now = only
      ? new Map([...saved.latest, ...only.map((path) => [path, looks.versionOf(path)] as const)])
      : await looks.take().catch(() => undefined);
    const paths = now && !this.isBlind ? looks.changed(saved.latest, now) : undefined;
    this.isBlind = false;
    const writerOf = (path: string): Writer => except.get(path) ?? by;
    const { iteration } = this.loop.store.state;
    for (const path of paths ?? []) {
      const [writer, rounds] = [writerOf(path), saved.authors.get(path) ?? {}];
      if (writer !== "loop")
        rounds[writer] = { first: rounds[writer]?.first ?? iteration, latest: iteration };
      saved.authors.set(path, rounds);
    }
    for (const follower of this.followers) await follower(writerOf, paths, only);
    saved.latest = now ?? saved.latest;
    if (paths?.length) this.save();
  }

  /** Records what one writer has done to these paths, while all others are still open to the user. */
  noteOnly(state: State, paths: string[], writer: Writer): Promise<void> {
    return this.note({ by: authorNow(state), except: new Map(paths.map((path) => [path, writer])) }, paths);
  }

  /** Records the one file that a call of `edit` or `write` is about to change, as it is before that. */
  async beforeWrite(state: State, path: string): Promise<Patch> {
    const { looks, saved } = await this.open();
    // A file that no look holds is taken to be as it was. A follower that needs to know reads it itself.
    if (!saved.latest.has(path)) saved.latest.set(path, looks.versionOf(path));
    await this.noteOnly(state, [path], state.writing.includes(path) ? "model" : authorNow(state));
    return { writing: [...new Set([...state.writing, path])] };
  }

  /** Forgets that the open round has changed these paths, as its work there is undone for good. */
  async undone(paths: string[]): Promise<void> {
    const { saved } = await this.open();
    for (const rounds of paths.flatMap((path) => saved.authors.get(path) ?? []))
      if (rounds.model?.first === this.loop.store.state.iteration) delete rounds.model;
    this.save();
  }

  roundBegins(): void {
    this.beforeRound = this.opened && new Map(this.opened.saved.latest);
  }

  /** The files that the model has changed in the round, as of the latest look. It is asked once. */
  ofRound(round: number): { path: string; deleted: boolean }[] | undefined {
    const { opened, beforeRound } = this;
    this.beforeRound = undefined;
    if (!opened || !beforeRound) return undefined;
    const { looks, saved } = opened;
    return looks
      .changed(beforeRound, saved.latest)
      .filter((path) => saved.authors.get(path)?.model?.latest === round)
      .map((path) => ({ path, deleted: !looks.versionOf(path) }));
  }

  /** The files that differ from the loop's start, unless that is not known. */
  async sinceStart({ withLines = false } = {}): Promise<FileChange[] | undefined> {
    const { looks, saved } = await this.open();
    const now = saved.isLate ? undefined : await looks.take().catch(() => undefined);
    if (!now) return undefined;
    const paths = looks.changed(saved.first, now);
    const counts = withLines ? await looks.lineCounts(paths, saved.first) : undefined;
    const authorsOf = (path: string): Author[] => Object.keys(saved.authors.get(path) ?? {}) as Author[];
    return paths.map((path) => ({ path, by: authorsOf(path), lines: counts?.get(path) }));
  }

  /** A hash that stays the same for as long as the project's files do. */
  async fingerprint(): Promise<string | undefined> {
    const now = await (await this.open()).looks.take().catch(() => undefined);
    return now && hash("sha1", JSON.stringify([...now].toSorted(([a], [b]) => (a < b ? -1 : 1))));
  }

  forget(): void {
    this.opened = undefined;
    this.moves?.forget();
    for (const path of [this.folder, privateFile(this.loop.ctx)]) attempt(() => removeAll(path));
  }

  /** Reads the record after a restart. If it is gone, a new one begins. */
  async open(): Promise<Opened> {
    const { ctx } = this.loop;
    this.opened ??= this.stored();
    this.isBlind ||= !this.opened;
    if (!this.opened) await this.begin(true);
    if (this.opened?.saved.withGit)
      this.moves ??= await HeadMoves.open(ctx.cwd, ctx.sessionManager.getSessionId()).catch(() => undefined);
    return this.opened as Opened;
  }

  private stored(): Opened | undefined {
    const stored = readJson<Saved>(join(this.folder, "record"));
    if (!stored) return undefined;
    const { withGit, first, latest, authors } = stored;
    const saved = { ...stored, first: new Map(first), latest: new Map(latest), authors: new Map(authors) };
    return { looks: new Looks(new Project(this.loop.ctx, withGit), this.folder), saved };
  }

  /** A failure is ignored: after a restart, the ending then says less. */
  private save(): void {
    if (!this.opened) return;
    const { first, latest, authors, ...rest } = this.opened.saved;
    const lists = { first: [...first], latest: [...latest], authors: [...authors] };
    attempt(() => writeJson(join(this.folder, "record"), { ...rest, ...lists }));
  }
}
