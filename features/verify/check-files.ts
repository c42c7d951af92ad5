// Follows the files that define the check, and the goal's lists, and notes which changes are the model's.
import { hash } from "node:crypto";
import { resolve } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { Loop, LoopPart, messagesIn, realPath, type State, statOf } from "../../index.ts";
import { LARGEST_UNTRACKED } from "../git/ignored.ts";
import { checkedOutSince, headMark, HeadMark } from "../git/moves.ts";
import { RACY_MS } from "../git/scan.ts";
import { commitsSince, projectFiles } from "../git/stamps.ts";
import { takenForUsers } from "../git/state.ts";
import { WorkingTree } from "../git/working-tree.ts";
import { endsWhenMet } from "../options/table.ts";
import { type Patch, patched } from "../rounds/state.ts";
import { peek, workingTreeOf } from "../util/files.ts";
import { service } from "../util/service.ts";
import { listed } from "../util/text.ts";
import { aroundToolCalls } from "../util/tool-calls.ts";
import { definingFiles } from "./definition.ts";
import { listRecord, specifications } from "./lists.ts";
import { Originals } from "./originals.ts";

/** Remembers what those files were like when they were last looked at. */
export class CheckFiles extends LoopPart {
  readonly originals = new Originals(this.loop.ctx);
  private readonly hashes = new Map<string, { stamp: string; content: string }>();
  /** Whether tool calls or a check are running, and where HEAD was as they began. */
  private working = false;
  private mark?: HeadMark;

  /**
   * Records the files as the loop starts. What the model has changed stays the model's, unless the user has accepted
   * it since.
   */
  async gather(state: State): Promise<Patch> {
    const { ctx } = this.loop;
    const { options, defining: before } = state;
    const { head, paths: committed, isAll } = await commitsSince(ctx, state.headAtEnd);
    const isAccepted = (path: string, content?: string): boolean =>
      committed.includes(path) ||
      (state.headAtEnd !== null && content !== undefined && content !== this.contentOf(path));
    const tampered = Object.entries(state.tampered).filter(
      ([path]) => !isAccepted(path, state.tamperedAs[path]),
    );
    const paths = options.check ? definingFiles(options.check, ctx.cwd, await projectFiles(ctx)) : [];
    const defining = Object.fromEntries([
      ...paths.map((path) => [path, this.contentOf(path)] as const),
      ...tampered.map(([path]) => [path, before[path] ?? "unknown"] as const),
    ]);
    const boxes = Object.entries(state.boxes).map(([name, list]) => {
      const accepted = {
        ...listRecord(undefined, this.contentOf(name), resolve(ctx.cwd, name), false),
        wasTicked: list.wasTicked,
      };
      return [name, isAccepted(name, list.content) ? accepted : list] as const;
    });
    const isUsers = isAll || Object.entries(before).some(([path, content]) => defining[path] !== content);
    this.originals.keepOnly(Object.values(defining));
    for (const path of endsWhenMet(options) ? paths : [])
      this.originals.keep(resolve(ctx.cwd, path), this.contentOf(path));
    return {
      ...(isUsers ? RECOUNT : {}),
      defining,
      tampered: Object.fromEntries(tampered),
      boxes: Object.fromEntries(
        boxes.filter(([name]) => this.contentOf(name) || state.boxes[name]?.content === ""),
      ),
      headAtGoal: state.headAtGoal || head,
      headAtEnd: null,
      gathered: true,
    };
  }

  /** As the loop ends, deletes the saved originals of the files that are in no doubt. The next start saves them anew. */
  keepOnlyDoubted(): void {
    const { met, tampered, defining } = this.loop.store.state;
    this.originals.keepOnly(met ? [] : Object.keys(tampered).map((path) => defining[path] ?? ""));
  }

  /** Is called before tool calls or a round's check. All that has changed until now is the user's. */
  async workBegins(mayRunGit: boolean): Promise<void> {
    if (!this.working) this.look(false);
    this.working = true;
    const { ctx, store } = this.loop;
    if (!mayRunGit || !endsWhenMet(store.state.options) || !workingTreeOf(realPath(ctx.cwd))) return;
    this.mark ??= await service(this.loop, WorkingTree)
      .repository()
      .then(headMark, () => undefined);
  }

  /**
   * Is called after tool calls or a round's check. What has changed is the model's, except what the user has pulled
   * meanwhile.
   */
  async workEnds(): Promise<void> {
    const { mark } = this;
    this.mark = undefined;
    this.working = false;
    const pulled =
      mark &&
      service(this.loop, WorkingTree)
        .repository()
        .then((repository) => checkedOutSince(repository, mark));
    const users = await pulled?.catch(() => undefined);
    if (this.loop.driver.on) this.look(true, users);
  }

  /**
   * Finds what has changed since the last look. With `byModel` that is the model's, except for the paths in `users`;
   * otherwise it is the user's.
   */
  look(byModel: boolean, users: string[] = []): void {
    const { store, display } = this.loop;
    const { state } = store;
    // While a round's work is set aside, the files do not show what the model has undone or the user has done.
    const { aside } = state.found;
    if (aside && !byModel) return;
    const isModels = (path: string): boolean => byModel && !users.includes(path);
    const patch = {
      ...this.definingNow(state, isModels),
      boxes: aside ? state.boxes : this.listsNow(state, isModels),
    };
    if (
      Object.entries(patch).every(([field, value]) => isDeepStrictEqual(value, state[field as keyof State]))
    )
      return;
    store.update((later) => patched(later, patch));
    store.save();
    const news = Object.keys(store.state.tampered).filter((path) => !Object.hasOwn(state.tampered, path));
    if (news.length > 0)
      display.say(`Round ${state.iteration} changed files that define the check: ${listed(news)}`);
  }

  /**
   * The present state of the files that define the check. A version of the user's becomes the original. They may have
   * removed tests, so those are counted anew.
   */
  private definingNow(state: State, isModels: (path: string) => boolean): Patch {
    const [accepted, tampered, tamperedAs] = [
      {} as State["defining"],
      { ...state.tampered },
      {} as State["tamperedAs"],
    ];
    for (const [path, original] of Object.entries(state.defining)) {
      const content = this.contentOf(path);
      if (content === original) {
        if (!state.found.aside) delete tampered[path];
      } else if (isModels(path) || content === state.tamperedBefore[path]) tampered[path] ??= state.iteration;
      else if (!Object.hasOwn(tampered, path)) accepted[path] = content;
      if (Object.hasOwn(tampered, path)) tamperedAs[path] = content;
      else if (endsWhenMet(state.options)) this.originals.keep(resolve(this.loop.ctx.cwd, path), content);
    }
    const paths = Object.keys(accepted);
    if (paths.length === 0) return { tampered, tamperedAs };
    // Before the first round, no process of the model's can have made the change.
    const noted = state.iteration > state.base ? { ...takenForUsers(state, paths), ...RECOUNT } : {};
    return { tampered, tamperedAs, defining: { ...state.defining, ...accepted }, ...noted };
  }

  /** The present state of the goal's lists. A list stays known even if nothing names it any longer. */
  private listsNow(state: State, isModels: (path: string) => boolean): State["boxes"] {
    const { cwd } = this.loop.ctx;
    const named = endsWhenMet(state.options) ? specifications(state, cwd).map(({ name }) => name) : [];
    const lists = [...new Set([...Object.keys(state.boxes), ...named])].flatMap((name) => {
      const [known, content] = [state.boxes[name], this.contentOf(name)];
      if (known?.content === content) return [[name, known] as const];
      return content || isModels(name)
        ? [[name, listRecord(known, content, resolve(cwd, name), isModels(name))] as const]
        : [];
    });
    return Object.fromEntries(lists);
  }

  /**
   * The hash of a file's content, or an empty text if it is gone. A very new file is read again, as its times may not
   * show a second write.
   */
  private contentOf(path: string): string {
    const file = resolve(this.loop.ctx.cwd, path);
    const stat = statOf(file);
    if (!stat?.isFile()) return "";
    const [stamp, known] = [`${stat.size} ${stat.mtimeMs} ${stat.ctimeMs}`, this.hashes.get(path)];
    if (known?.stamp === stamp) return known.content;
    const content = hash("sha1", peek(file, "start", LARGEST_UNTRACKED)).slice(0, 12);
    if (stat.ctimeMs < Date.now() - RACY_MS) this.hashes.set(path, { stamp, content });
    return content;
  }
}

const RECOUNT: Patch = { testsAtStart: null, testsCounted: false };

export function hookCheckFiles(loop: Loop): void {
  const { store, driver, ctx, events } = loop;
  const files = service(loop, CheckFiles);
  const isFollowed = (): boolean => driver.on && store.state.gathered;
  aroundToolCalls(loop, {
    call: (file) => (isFollowed() ? files.workBegins(!file) : undefined),
    end: () => (isFollowed() ? files.workEnds() : undefined),
  });
  // A change that the loop has undone is no doubt.
  events.on("judged", () => {
    if (isFollowed()) files.look(false);
  });
  // After a crash in a tool call, what that call did has not been seen.
  let inCall =
    messagesIn(ctx.sessionManager.getBranch()).at(-1)?.role === "assistant" &&
    store.lastReply()?.stopReason === "toolUse";
  events.on("shown", () => {
    if (!driver.on || !inCall) return;
    inCall = false;
    files.look(true);
  });
}
