// What the reviewer is shown: the user's messages, the goal's lists, the changes under --allow, and all changes.
import { resolve } from "node:path";
import * as Pi from "@earendil-works/pi-coding-agent";
import { Loop, realPath, type State } from "../../index.ts";
import { diffSoFar } from "../git/chain.ts";
import { ignoredSinceStart } from "../git/ignored.ts";
import { messagesText, saidIn } from "../rounds/said.ts";
import { isInside } from "../util/files.ts";
import { service } from "../util/service.ts";
import { readList } from "./lists.ts";
import { Originals } from "./originals.ts";
import { WorkLists } from "./work-lists.ts";

export async function evidenceFor(loop: Loop, state: State): Promise<string[]> {
  const { ctx } = loop;
  const lists = service(loop, WorkLists).find(state, true).names;
  const fileOf = (path: string): string => realPath(resolve(ctx.cwd, path));
  const inside = [...lists, ...state.allowed].map(fileOf).filter((file) => isInside(ctx.cwd, file));
  const hidden = await ignoredSinceStart(ctx, state, inside).catch(() => inside);
  const shown = (path: string, text: (now: string) => string): string =>
    hidden.includes(fileOf(path)) ? "(private, and so left out)" : text(readList(fileOf(path)).text);

  const patches = state.allowed.map((path) => {
    const before = readList(service(loop, Originals).versions.find(state.defining[path]) ?? "").text;
    const patch = (now: string): string => Pi.generateUnifiedPatch(path, before, now);
    return isInside(ctx.cwd, path) ? shown(path, patch) : `${path} leads out of the project.`;
  });
  const said = messagesText(saidIn(loop.store.log));
  const sections = [
    said &&
      `## What the user said, newest last\nA message since the goal was given may change that goal.\n${said}`,
    ...lists.map((name) => `## Specification: ${name}\n${shown(name, (text) => text)}`),
    patches.length > 0 &&
      `## Changes to tests, which the user allows only as far as the goal needs them\n${patches.join("\n")}`,
    await diffSoFar(loop),
  ];
  return sections.flatMap((section) => section || []);
}
