// Follows the Markdown files that a goal stands on, and what the model does to their boxes.
import { dirname, resolve } from "node:path";
import { isFile, LoopPart, realPath, type State } from "../../index.ts";
import type { Writer } from "../changes/record.ts";
import { endsWhenMet } from "../options/table.ts";
import type { Patch } from "../rounds/state.ts";
import { expandPath, isInside, relativePath } from "../util/files.ts";
import { service } from "../util/service.ts";
import { type Boxes, boxesIn, markdownFiles, type Mentions, readList } from "./lists.ts";
import { Originals } from "./originals.ts";

type ListRecord = State["boxes"][string];
const NO_BOXES: Boxes = { open: [], ticked: [] };

/** Reads each list, and looks for the files that it names, only when it has changed. */
export class WorkLists extends LoopPart {
  private readonly versions = service(this.loop, Originals).versions;
  private readonly mentions = new Map<string, Mentions & { version: string }>();
  private readonly parsed = new Map<string, Boxes | undefined>();

  /**
   * `--file`, the Markdown files that the goal names, and the project's files that those name in turn. `overlong` are
   * the lists that name more than are read. With `anew`, names that led to no file are tried again.
   */
  find({ goal, options }: State, anew: boolean): { names: string[]; overlong: string[] } {
    const { cwd } = this.loop.ctx;
    const overlong: string[] = [];
    const namedBy = (source: string, version: string, read: () => Mentions): string[] => {
      let known = this.mentions.get(source);
      if (known?.version !== version || (anew && known.hasDeadNames)) known = { ...read(), version };
      this.mentions.set(source, known);
      if (known.isCut) overlong.push(source);
      return known.files;
    };
    const nameOf = (file: string): string => relativePath(cwd, file);
    const inGoal = namedBy("The goal", goal, () => markdownFiles(goal, [cwd]));
    const named = [...new Set([expandPath(cwd, options.file ?? ""), ...inGoal])].filter(isFile);
    const mentioned = named.flatMap((file) =>
      namedBy(nameOf(file), this.versionOf(file), () => {
        const found = markdownFiles(readList(file).text, [dirname(file), cwd]);
        return { ...found, files: found.files.filter((path) => isInside(cwd, path)) };
      }),
    );
    return { names: [...new Set([...named, ...mentioned])].map(nameOf), overlong };
  }

  /** Brings the record of each list up to date. A list stays known even if nothing names it any longer. */
  follow(writerOf: (path: string) => Writer, paths?: string[]): void {
    const { store } = this.loop;
    const { state } = store;
    // While a round's work is set aside, the files do not show what the model has done.
    if (!endsWhenMet(state.options) || state.found.aside) return;
    const { names } = this.find(state, paths?.some((path) => /\.(?:md|markdown)$/i.test(path)) ?? true);
    const lists = [...new Set([...Object.keys(state.boxes), ...names])].flatMap((name) => {
      const list = this.recordOf(name, state.boxes[name], writerOf(name) !== "user");
      return list ? [[name, list] as const] : [];
    });
    store.update((later) => ({ ...later, boxes: Object.fromEntries(lists) }));
  }

  /** The records as the loop starts. What the model has done to a list stays, unless the user has `accepted` it. */
  gather({ boxes }: State, accepted: (path: string, version?: string) => boolean): Patch {
    const lists = Object.entries(boxes).flatMap(([name, list]) => {
      const fresh = accepted(name, list.content) ? this.recordOf(name, undefined, false) : list;
      return fresh ? [[name, { ...fresh, wasTicked: list.wasTicked }] as const] : [];
    });
    return { boxes: Object.fromEntries(lists) };
  }

  /** The boxes of a version of a list. There are none if it is nested too deeply to be read. */
  boxesOf(version: string, file = this.versions.find(version)): Boxes | undefined {
    if (!file) return NO_BOXES;
    if (!this.parsed.has(version)) this.parsed.set(version, boxesIn(readList(file).text));
    return this.parsed.get(version);
  }

  /** A list may be a link, and its boxes are then those of the file behind it. */
  private versionOf(file: string): string {
    return this.versions.of(realPath(file));
  }

  /** The record of a list as it is now. Its `start` follows all changes but the model's, so that only those differ from it. */
  private recordOf(name: string, known: ListRecord | undefined, byModel: boolean): ListRecord | undefined {
    const file = resolve(this.loop.ctx.cwd, name);
    if (known?.content === this.versionOf(file)) return known;
    const content = this.versions.keep(realPath(file));
    if (!content && !(known && byModel)) return undefined;
    const { open, ticked } = this.boxesOf(content, file) ?? NO_BOXES;
    const now = { all: open.length + ticked.length, ticked: ticked.length };
    if (!known) return { content, start: now, now, wasTicked: false };
    const { start, wasTicked } = known;
    if (byModel) {
      // Boxes that were ticked may be pruned, so they no longer count for the start either.
      const remaining = new Set(ticked);
      const gone = this.boxesOf(known.content)?.ticked.filter((text) => !remaining.has(text)) ?? [];
      const pruned = Math.min(gone.length, Math.max(0, known.now.all - now.all));
      const rest = { all: Math.max(0, start.all - pruned), ticked: Math.max(0, start.ticked - pruned) };
      return { content, start: rest, now, wasTicked: wasTicked || now.ticked > known.now.ticked - pruned };
    }
    const [removed, gained] = [start.all - known.now.all, Math.max(0, known.now.ticked - start.ticked)];
    const all = removed > 0 ? Math.min(start.all, now.all + removed) : now.all;
    return {
      content,
      start: { all, ticked: Math.max(now.ticked - gained, Math.min(start.ticked, now.ticked)) },
      now,
      wasTicked,
    };
  }
}
