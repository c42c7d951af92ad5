// Where each running loop can be found by other Pis.
import * as fs from "node:fs";
import { join } from "node:path";
import * as Pi from "@earendil-works/pi-coding-agent";
import { fromJson, isOtherLivePi, Loop, type Owner, runningElsewhere, statOf } from "../../index.ts";
import { readJson } from "../files.ts";

/** Where a loop is, and who last drove it. Its inbox is a folder beside `file`, while a command is on its way. */
export interface Address {
  cwd: string;
  file: string;
  owner: Owner;
}

/** A running loop leaves its Address here, so it is found even if its session is elsewhere, damaged or unsaved. */
export const addressBook = (id = ""): string => join(Pi.getAgentDir(), "sessions", "pi-loop", id);

export function ownAddress({ cwd, sessionManager }: Pi.ExtensionContext, owner: Owner): Address {
  return { cwd, file: sessionManager.getSessionFile() ?? addressBook(sessionManager.getSessionId()), owner };
}

function setAddress(session: string, address?: Address): void {
  try {
    if (!address) return fs.rmSync(addressBook(session));
    fs.mkdirSync(addressBook(), { recursive: true });
    fs.writeFileSync(addressBook(session), JSON.stringify(address));
  } catch {
    // A Pi that opens this session still finds the loop.
  }
}

/** The other process that runs this session's loop. */
export function ownerElsewhere(loop: Loop): Owner | undefined {
  const { owner } = readJson<Address>(addressBook(loop.ctx.sessionManager.getSessionId())) ?? {};
  return runningElsewhere(loop) ?? (owner && isOtherLivePi(owner) ? owner : undefined);
}

function filesIn(folder: string): string[] {
  return statOf(folder) ? fs.readdirSync(folder).map((name) => join(folder, name)) : [];
}

/** The loops that run in this folder's other sessions. */
export function runningLoops({ cwd, sessionManager }: Pi.ExtensionContext): Address[] {
  return filesIn(addressBook())
    .flatMap((file) => readJson<Address>(file) ?? [])
    .filter((address) => address.cwd === cwd && address.owner.session !== sessionManager.getSessionId())
    .filter(({ owner }) => isOtherLivePi(owner));
}

/** The latest of this folder's other sessions that had a loop. */
export async function latestLoop({ cwd, sessionManager }: Pi.ExtensionContext): Promise<Address | undefined> {
  const sessions = filesIn(sessionManager.getSessionDir() || Pi.SessionManager.create(cwd).getSessionDir())
    .filter((file) => file.endsWith(".jsonl") && file !== sessionManager.getSessionFile())
    .map((file) => ({ file, time: statOf(file)?.mtimeMs ?? 0 }));
  for (const { file } of sessions.toSorted((a, b) => b.time - a.time)) {
    const address = await addressIn(file);
    if (address?.cwd === cwd) return address;
  }
  return undefined;
}

/** Reads only a session's first line and its last owner. A fork has that of another session. */
async function addressIn(file: string): Promise<Address | undefined> {
  const bytes = await fs.promises.readFile(file).catch(() => Buffer.alloc(0));
  const header = fromJson(bytes.toString("utf8", 0, bytes.indexOf("\n"))) as Pi.SessionHeader | undefined;
  const at = bytes.lastIndexOf('"owner":{"session":"') + '"owner":'.length;
  const owner = fromJson(bytes.toString("utf8", at, bytes.indexOf("}", at) + 1)) as Owner | undefined;
  return header && owner?.session === header.id ? { cwd: header.cwd, file, owner } : undefined;
}

export function hookAddress({ ctx, store, driver, events }: Loop): void {
  let listed: Owner | undefined;
  events.on("shown", () => {
    if (driver.on === Boolean(listed)) return;
    const { owner } = store.state;
    setAddress(owner.session, driver.on ? ownAddress(ctx, owner) : undefined);
    listed = driver.on ? owner : undefined;
  });
}
