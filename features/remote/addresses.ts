// Where other Pis find the loops of a project.
import * as fs from "node:fs";
import { join } from "node:path";
import * as Pi from "@earendil-works/pi-coding-agent";
import {
  type Address,
  addressBook,
  addressFile,
  addressOf,
  isFile,
  isOtherLivePi,
  Loop,
  LoopPart,
  type Owner,
  realPath,
  runningElsewhere,
  type State,
  statOf,
  writeAddress,
} from "../../index.ts";
import { hasGuards } from "../options/table.ts";
import { isPaused } from "../rounds/state.ts";
import { isInside, isSamePath, outerTreeOf, readJson, trueName } from "../util/files.ts";
import { service } from "../util/service.ts";

export type Standing = NonNullable<Address["stands"]>;

declare module "../../index.ts" {
  interface Address {
    guarded?: boolean; // The loop has --keep-best or --protect, so no other may run beside it.
  }
}

export function standingOf(state: State): Standing {
  if (isPaused(state) || state.wish === "pause") return "paused";
  return state.phase === "running" ? "on" : "off";
}

/** The addresses whose session id begins with this text, the latest first. */
function readAddresses(session = ""): Address[] {
  return filesIn(addressBook(), session).flatMap((file) => readJson<Address>(file) ?? []);
}

/**
 * Writes an address. Of a folder's loops that are off, only the latest keeps one, to show that the project has had a
 * loop.
 */
export function replaceAddress(address: Address): void {
  writeAddress(address);
  for (const other of address.stands === "off" ? readAddresses() : []) {
    const outdated =
      other.stands === "off" && other.file !== address.file && isSamePath(other.cwd, address.cwd);
    if (outdated) void fs.promises.unlink(addressFile(other)).catch(() => {});
  }
}

/** A loop's project is its working tree, with submodules, or without git its folder and all below it. */
function isInProject(here: string, { cwd }: Address): boolean {
  const tree = outerTreeOf(realPath(cwd));
  return tree === outerTreeOf(realPath(here)) && (tree !== undefined || isInside(cwd, here));
}

/** The user's loops that run in other projects, unless this project has ever had a loop. */
export function loopsMeantInstead({ cwd }: Pi.ExtensionContext): Address[] {
  const all = readAddresses();
  return all.some((address) => isInProject(cwd, address)) ? [] : all.filter(isRunning);
}

/** The files of a folder whose name begins with `prefix`, the newest first. */
export function filesIn(folder: string, prefix = ""): string[] {
  const names = statOf(folder) ? fs.readdirSync(folder) : [];
  const files = names.filter((name) => name.startsWith(prefix)).map((name) => join(folder, name));
  const dated = files.map((file) => ({ file, time: statOf(file)?.mtimeMs ?? 0 }));
  return dated.toSorted((a, b) => b.time - a.time).map(({ file }) => file);
}

export const isRunning = ({ owner }: Address): boolean => isOtherLivePi(owner);

/** The project's loops that run or have a session, the latest first. */
function projectLoops({ cwd }: Pi.ExtensionContext, session?: string): Address[] {
  const near = readAddresses(session).filter(
    (address) => isInProject(cwd, address) && (isRunning(address) || isFile(address.file)),
  );
  const files = near.map(({ file }) => trueName(file));
  return near.filter((_address, i) => files.indexOf(files[i] ?? "") === i);
}

/** The project's loops in sessions other than this one. */
export function otherLoops(ctx: Pi.ExtensionContext): Address[] {
  return projectLoops(ctx).filter(({ owner }) => owner.session !== ctx.sessionManager.getSessionId());
}

/** This session's loop, if another process runs it. */
export function addressElsewhere(loop: Loop): Address | undefined {
  const { ctx } = loop;
  const owner = runningElsewhere(loop);
  if (owner) return addressOf(ctx, owner);
  const id = ctx.sessionManager.getSessionId();
  return projectLoops(ctx, id).find((address) => address.owner.session === id && isRunning(address));
}

/** Writes this session's address when its loop starts, and updates it when the loop ends. */
export class Registration extends LoopPart {
  /** The address, for as long as this process takes commands there. */
  address?: Address;

  open(owner: Owner, stands: Standing): void {
    this.address = {
      ...addressOf(this.loop.ctx, owner),
      stands,
      guarded: stands === "on" && hasGuards(this.loop.store.state.options),
    };
    writeAddress(this.address);
  }

  close(): void {
    if (!this.address) return;
    const owner = { ...this.address.owner, pid: 0 };
    replaceAddress({ ...this.address, owner, stands: standingOf(this.loop.store.state) });
    this.address = undefined;
  }
}

export function hookAddress(loop: Loop): void {
  const { store, driver, events } = loop;
  const registration = service(loop, Registration);
  events.on("shown", () => {
    if (driver.on && registration.address?.guarded !== hasGuards(store.state.options))
      registration.open(store.state.owner, "on");
    if (!driver.on && registration.address?.stands === "on") registration.close();
  });
}
