// Where other Pis find the loops of a project.
import { hash } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import * as Pi from "@earendil-works/pi-coding-agent";
import {
  isFile,
  isOtherLivePi,
  Loop,
  LoopPart,
  type Owner,
  runningElsewhere,
  type State,
  statOf,
} from "../../index.ts";
import { isInside, readJson, realPath, workingTreeOf } from "../files.ts";
import { own } from "../own.ts";
import { isPaused } from "../rounds/state.ts";

/** A loop that is "on" has yet to end, whether its Pi lives or not. */
export type Standing = "on" | "paused" | "preparing" | "off";

/** Where a loop is, and who last drove it. Its inbox is a folder beside `file`, while a command is on its way. */
export interface Address {
  cwd: string;
  file: string;
  owner: Owner;
  stands?: Standing; // As that Pi left it.
}

/** Every loop leaves its Address here, so it is found even if its session is elsewhere, damaged or unsaved. */
export const addressBook = (name = ""): string => join(Pi.getAgentDir(), "sessions", "pi-loop", name);

export function standingOf(state: State): Standing {
  if (isPaused(state) || state.wish === "pause") return "paused";
  return state.phase === "running" ? "on" : "off";
}

function ownAddress({ cwd, sessionManager }: Pi.ExtensionContext, owner: Owner): Address {
  return { cwd, file: sessionManager.getSessionFile() ?? addressBook(sessionManager.getSessionId()), owner };
}

/** Two projects may use one session id. */
const placeOf = ({ owner, file }: Address): string =>
  addressBook(`${owner.session}-${hash("sha1", file).slice(0, 8)}`);

/** Those whose session id begins so, the latest first. */
function readAddresses(session = ""): Address[] {
  return filesIn(addressBook(), session).flatMap((file) => readJson<Address>(file) ?? []);
}

/** An unsaved loop leaves nothing behind, and of a folder's loops that are off, only the latest is kept. */
export function writeAddress(address: Address): void {
  const path = placeOf(address);
  try {
    if (!address.owner.pid && !isFile(address.file)) return fs.rmSync(path, { force: true });
    for (const other of address.stands === "off" ? readAddresses() : []) {
      if (other.cwd === address.cwd && other.stands === "off") fs.rmSync(placeOf(other), { force: true });
    }
    fs.mkdirSync(addressBook(), { recursive: true });
    fs.writeFileSync(`${path}.${process.pid}`, JSON.stringify(address));
    fs.renameSync(`${path}.${process.pid}`, path);
  } catch {
    // A Pi that opens this session still finds the loop.
  }
}

/** A loop's project is its working tree or, without git, its folder and all below it. */
function isInProject(here: string, { cwd }: Address): boolean {
  return isInside(cwd, here) && workingTreeOf(realPath(cwd)) === workingTreeOf(realPath(here));
}

/** Those whose name begins so, the newest first. */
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
  return near.filter(({ file }, i) => near.findIndex((other) => other.file === file) === i);
}

/** Those of other sessions. */
export function otherLoops(ctx: Pi.ExtensionContext): Address[] {
  return projectLoops(ctx).filter(({ owner }) => owner.session !== ctx.sessionManager.getSessionId());
}

/** This session's loop, if another process runs it. */
export function addressElsewhere(loop: Loop): Address | undefined {
  const { ctx } = loop;
  const owner = runningElsewhere(loop);
  if (owner) return ownAddress(ctx, owner);
  const id = ctx.sessionManager.getSessionId();
  return projectLoops(ctx, id).find((address) => address.owner.session === id && isRunning(address));
}

/** Owns this session's address. */
export class Listing extends LoopPart {
  /** While this process takes commands there. */
  address?: Address;

  open(owner: Owner, stands: Standing): void {
    this.address = { ...ownAddress(this.loop.ctx, owner), stands };
    writeAddress(this.address);
  }

  close(): void {
    if (!this.address) return;
    const owner = { ...this.address.owner, pid: 0 };
    writeAddress({ ...this.address, owner, stands: standingOf(this.loop.store.state) });
    this.address = undefined;
  }
}

export function hookAddress(loop: Loop): void {
  const { store, driver, events } = loop;
  const listing = own(loop, Listing);
  events.on("shown", () => {
    if (driver.on && !listing.address) listing.open(store.state.owner, "on");
    if (!driver.on && listing.address?.stands === "on") listing.close();
  });
}
