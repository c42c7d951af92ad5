// Keeps each file that defines the check as the user left it, which is what "met" is proved on.
//
// A file that the user changes gets a new original. One that anyone else changes is "tampered" until it is like its
// original again. The record of changes says who it was.
import { setImmediate as nextTick } from "node:timers/promises";
import { LoopPart, type State } from "../../index.ts";
import { ChangeRecord, type Writer } from "../changes/record.ts";
import { isAsBefore, Versions } from "../changes/versions.ts";
import { LARGEST_UNTRACKED } from "../git/ignored.ts";
import type { Patch } from "../rounds/state.ts";
import { FILES_PER_TICK, privateFile } from "../util/files.ts";
import { mergeFiles } from "../util/git.ts";
import { service } from "../util/service.ts";
import { listed } from "../util/text.ts";
import { Definition } from "./definition.ts";

type Files = Pick<State, "defining" | "tampered" | "tamperedAs" | "shelved">;

/** The user may have removed tests, so those are counted anew. */
export const RECOUNT: Patch = { testsAtStart: null, testsCounted: false };

export class Originals extends LoopPart {
  readonly versions = new Versions(`${privateFile(this.loop.ctx)}-originals`, LARGEST_UNTRACKED);
  private readonly record = service(this.loop, ChangeRecord);
  private known?: { check: string; definition: Definition };

  /** What defines the check that is in force. */
  async definition(): Promise<Definition> {
    const { check = "" } = this.loop.store.state.options;
    const { project } = this.record;
    if (this.known?.check !== check) {
      const files = check ? await project.files().catch(() => []) : [];
      this.known = { check, definition: new Definition(check, project, files) };
    }
    return this.known.definition;
  }

  /** Takes the originals as the loop starts. A tampered file stays so, unless the user has `accepted` it. */
  async gather(state: State, accepted: (path: string, version?: string) => boolean): Promise<Patch> {
    const { options, defining: before } = state;
    const { project } = this.record;
    this.known = undefined;
    const definition = await this.definition();
    const guarded = await project.matching(definition.projectFiles, options.protect);
    const files: Files = { defining: {}, tampered: {}, tamperedAs: {}, shelved: { ...state.shelved } };
    for (const [i, path] of [...definition.files(), ...guarded].entries()) {
      if (i % FILES_PER_TICK === 0) await nextTick();
      const version = this.versions.keep(project.at(path));
      if (version) files.defining[path] = version;
    }
    for (const [path, round] of Object.entries(state.tampered)) {
      const [original = "", last] = [before[path], state.tamperedAs[path]];
      const now = this.versions.keep(project.at(path));
      if (!accepted(path, last)) setFile(files, path, { original, now, round });
      else if (last && now !== last) files.shelved[path] = { from: original, to: last };
    }
    this.keepOnly(files, Object.values(files.defining), state);
    const isUsers = Object.entries(before).some(
      ([path, old]) => !isAsBefore(old, files.defining[path] ?? ""),
    );
    const allowed = await this.allowedAmong(Object.keys(files.tampered));
    return { ...(isUsers ? RECOUNT : {}), ...files, allowed, following: true };
  }

  /** As the loop ends, deletes the copies of the files that are in no doubt. The next start takes them anew. */
  keepOnlyDoubted(): void {
    const { state } = this.loop.store;
    if (state.met) this.versions.keepOnly([]);
    else this.keepOnly(state, [], state);
  }

  /** Reads the defining files among `paths` again, and those that git may not see. Without `paths`, it reads all. */
  async follow(writerOf: (path: string) => Writer, paths?: string[]): Promise<void> {
    const { store, display } = this.loop;
    if (!store.state.options.check) return;
    const [definition, { state }] = [await this.definition(), store];
    const { project } = this.record;
    // Until the originals are taken, a file that is not among them may well be the user's.
    const others = state.following ? (paths ?? (await project.files().catch(() => []))) : [];
    const known = paths ? [...paths, ...definition.scripts] : Object.keys(state.defining);
    const followed = new Set([
      ...known.filter((path) => Object.hasOwn(state.defining, path)),
      ...Object.keys(state.tampered),
      ...others.filter((path) => definition.kindOf(path)),
    ]);
    const changed = [...followed].filter((path) => {
      const last = state.tamperedAs[path] ?? state.defining[path] ?? "";
      return !isAsBefore(last, this.versions.of(project.at(path)));
    });
    if (changed.length === 0) return;
    const { defining, tampered, tamperedAs, shelved } = state;
    const files = structuredClone({ defining, tampered, tamperedAs, shelved });
    for (const path of changed) await this.read(files, path, writerOf(path));
    const news = Object.keys(files.tampered).filter((path) => !Object.hasOwn(tampered, path));
    const allowed = [
      ...state.allowed.filter((path) => path in files.tampered),
      ...(await this.allowedAmong(news)),
    ];
    const isUsers = changed.some((path) => defining[path] && defining[path] !== files.defining[path]);
    const recounts = isUsers && state.iteration > state.base;
    store.update((later) => ({
      ...later,
      ...files,
      allowed: [...new Set(allowed)],
      ...(recounts ? RECOUNT : {}),
    }));
    store.save();
    const told = news.filter(
      (path) => writerOf(path) === "model" && defining[path] && !allowed.includes(path),
    );
    if (told.length > 0)
      display.say(`Round ${state.iteration} changed files that define the check: ${listed(told)}`);
  }

  private async read(files: Files, path: string, writer: Writer): Promise<void> {
    const { iteration, base } = this.loop.store.state;
    const now = this.versions.keep(this.record.project.at(path));
    const [original = "", last] = [files.defining[path], files.tamperedAs[path]];
    const change = last === undefined ? files.shelved[path] : { from: original, to: last };
    // What the check writes before any round, as when it formats, is part of the files that the user has given.
    const isUsers = writer === "user" || (writer === "loop" && iteration === base && last === undefined);
    const usersVersion = isUsers ? await this.without(change, now).catch(() => original) : original;
    setFile(files, path, { original: usersVersion, now, round: files.tampered[path] ?? iteration });
    if (change && !Object.hasOwn(files.tampered, path)) files.shelved[path] = change;
  }

  /**
   * The version that the user has saved, without the model's change. Where the two collide, it is as they saved it.
   * Throws if that cannot be worked out.
   */
  private async without(change: State["shelved"][string] | undefined, saved: string): Promise<string> {
    if (saved === change?.to) return change.from;
    if (!change?.from || !change.to || !saved) return saved;
    const copies = [saved, change.to, change.from].flatMap((version) => this.versions.find(version) ?? []);
    if (copies.length < 3) throw new Error("A version was not kept.");
    const merged = await mergeFiles(copies);
    return merged ? this.versions.keepContent(merged, copies[0] ?? "") : saved;
  }

  /** Those of these paths that --allow names and --protect does not. If git cannot tell, none. */
  private async allowedAmong(paths: string[]): Promise<string[]> {
    const { allow, protect } = this.loop.store.state.options;
    const { project } = this.record;
    const allowed = await project.matching(paths, allow).catch((): string[] => []);
    const guarded = await project.matching(allowed, protect).catch(() => allowed);
    return allowed.filter((path) => !guarded.includes(path));
  }

  /** Deletes all copies but those of tampered and shelved files, of the lists, and `more`. */
  private keepOnly({ defining, tamperedAs, shelved }: Files, more: string[], { boxes }: State): void {
    this.versions.keepOnly([
      ...Object.entries(tamperedAs).flatMap(([path, now]) => [defining[path] ?? "", now]),
      ...Object.values(shelved).flatMap(({ from, to }) => [from, to]),
      ...Object.values(boxes).map(({ content }) => content),
      ...more,
    ]);
  }
}

function setFile(
  files: Files,
  path: string,
  { original, now, round }: { original: string; now: string; round: number },
): void {
  for (const record of Object.values(files)) delete record[path];
  if (original) files.defining[path] = original;
  if (isAsBefore(original, now)) return;
  files.tampered[path] = round;
  files.tamperedAs[path] = now;
}

/** The tampered files that the user had, and has not allowed to change. */
export function changedOriginals({ tampered, defining, allowed }: State): string[] {
  return Object.keys(tampered).filter((path) => defining[path] && !allowed.includes(path));
}
